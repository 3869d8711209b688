"""Data loading, annotation parsing and COCO evaluation."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

import ota_jax as oj
from experiments.benchmarks.timing import Timing, print_row, print_timings, time_call
from ota_jax.evaluation import results_file
from ota_jax.evaluation.average_precision import BoxMetrics

CORE_COUNT = os.cpu_count() or 1
BATCH_SIZE = 16
WARMUP_BATCHES = 20
TIMED_BATCHES = 60


def benchmark_loader() -> None:
    """Compare the loader's throughput with YOLOX's."""
    from experiments.benchmarks import peers

    subset = oj.open_dataset(f"{os.environ['OTA_JAX_DATA']}/coco2017")
    # Repeat the records so that, like COCO, they exceed the image cache.
    dataset = replace(subset, records=list(subset.records) * 100)
    print("\n**Images per second: COCO's JPEGs at 640 px**\n")
    print("| | ours on threads | in processes | YOLOX's in processes | ratio |")
    print("|---|--:|--:|--:|--:|")
    for title, mosaic_probability in ("mosaic and mixup", 1.0), ("neither", 0.0):
        recipe = (
            oj.recipe("yolox-s").set("batch_size", BATCH_SIZE).set("augmentation.scales", [1.0])
        )
        recipe = recipe.set("augmentation.mosaic", mosaic_probability).resolve_for_dataset(dataset)
        reference = _measure_throughput(peers.stream_yolox_batches(dataset, recipe, CORE_COUNT))
        threads = _measure_throughput(recipe.create_loader(dataset).stream(0, 10**6, 0))
        processes = _measure_throughput(recipe.create_loader(dataset).stream(0, 10**6, CORE_COUNT))
        print_row(
            title,
            f"{threads:.0f}",
            f"{processes:.0f}",
            f"{reference:.0f}",
            f"{threads / reference:.1f}",
        )


def _measure_throughput(batches: Generator[Any]) -> float:
    """Return the images per second after the warmup."""
    timestamps = []
    with contextlib.closing(batches):
        for batch in islice(batches, WARMUP_BATCHES + TIMED_BATCHES + 1):
            jax.block_until_ready(batch)
            timestamps.append(time.perf_counter())
    return TIMED_BATCHES * BATCH_SIZE / (timestamps[-1] - timestamps[WARMUP_BATCHES])


def _write_annotations(path: Path, image_count: int, box_count: int) -> list[dict[str, Any]]:
    """Write a random COCO file, and return its annotations."""
    rng = np.random.default_rng(0)
    image_ids = rng.integers(image_count, size=box_count).tolist()
    category_ids = rng.integers(1, 81, box_count).tolist()
    boxes = rng.uniform(4, 230, (box_count, 4)).round(2).tolist()
    polygons = [rng.uniform(0, 640, 56).round(2).tolist()]
    annotations = [
        {
            "id": index + 1,
            "image_id": image_ids[index],
            "category_id": category_ids[index],
            "bbox": box,
            "area": box[2] * box[3],
            "iscrowd": 0,
            "segmentation": polygons,
        }
        for index, box in enumerate(boxes)
    ]
    images = [
        {"id": i, "file_name": f"{i}.jpg", "height": 480, "width": 640} for i in range(image_count)
    ]
    categories = [{"id": i, "name": f"class {i}"} for i in range(1, 81)]
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return annotations


def _write_detections(path: Path, annotations: list[dict[str, Any]], count: int) -> None:
    """Write `count` jittered copies of `annotations`, half of them with a random category."""
    rng = np.random.default_rng(1)
    detections = []
    for annotation in islice(cycle(annotations), count):
        detection = {
            "image_id": annotation["image_id"],
            "score": rng.random(),
            "bbox": (annotation["bbox"] + rng.uniform(0, 20, 4)).tolist(),
            "category_id": annotation["category_id"],
        }
        if rng.random() >= 0.5:
            detection["category_id"] = int(rng.integers(1, 81))
        detections.append(detection)
    path.write_text(json.dumps(detections))


OPEN_DATASET_SCRIPT = """
import re, sys, time, ota_jax as oj
oj.open_dataset  # Trigger the lazy import before timing.
start = time.perf_counter()
dataset = oj.open_dataset(sys.argv[1], pixels=False)
peak = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1e6
print(dataset.get_counts(), f"opened in {time.perf_counter() - start:.1f} s, with a peak of {peak:.2f} GB")
"""


def benchmark_files() -> None:
    """Time opening a COCO-sized annotation file, and evaluation against pycocotools."""
    with tempfile.TemporaryDirectory() as directory:
        gt_path = Path(directory, "instances.json")
        detections_path = Path(directory, "detections.json")
        _write_annotations(gt_path, image_count=118_000, box_count=860_000)
        print(f"\n{gt_path.stat().st_size / 1e6:.0f} MB of annotations:", flush=True)
        subprocess.run([sys.executable, "-c", OPEN_DATASET_SCRIPT, gt_path], check=True)
        annotations = _write_annotations(gt_path, image_count=5000, box_count=37_000)
        _write_detections(detections_path, annotations, 500_000)
        timings = _time_evaluation(gt_path, detections_path)
        print_timings("Scoring 500,000 detections on 5,000 images, from the files", timings)


def _time_evaluation(gt_path: Path, detections_path: Path) -> list[Timing]:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def evaluate_files() -> dict[str, Any]:
        dataset = oj.open_dataset(gt_path, pixels=False)
        detections = results_file.read_detections(epath.Path(detections_path), dataset)
        return BoxMetrics(dataset, detections).summary()

    start_time = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(gt_path)
        reference = COCOeval(coco, coco.loadRes(str(detections_path)), "bbox")
        reference.evaluate()
        reference.accumulate()
        reference.summarize()
    seconds = time.perf_counter() - start_time
    print(f"\nAP {evaluate_files()['AP']:.8f}; pycocotools gives {reference.stats[0]:.8f}.")
    return [time_call("ours", evaluate_files), Timing("pycocotools", seconds, seconds)]
