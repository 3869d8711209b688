"""Time and memory at a baseline size, and with each dimension scaled by 10."""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import PIL.Image

import ota_jax as oj
from experiments.benchmarks import scenes
from experiments.benchmarks.timing import print_row, time_call, time_jax

MAX_BYTES = 6 << 30
"""The memory limit of each command."""
MAX_CPU_SECONDS = 600
"""The CPU time limit of each command."""
HEIGHT = 240
WIDTH = 320
IMAGE_DIRECTORIES = ("coco/images", "voc", "yolo")


def _scale_each_dimension(**baseline: int) -> dict[str, dict[str, int]]:
    scaled = {f"10 x {name}": baseline | {name: 10 * size} for name, size in baseline.items()}
    return {"usual": baseline} | scaled


def _print_table(title: str, columns: dict[str, dict[str, str]]) -> None:
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for row_name in columns["usual"]:
        print_row(f"`{row_name}`", *(column[row_name] for column in columns.values()))


def benchmark_growth() -> None:
    """Measure how each assigner scales with objects, anchors and classes."""
    sizes = _scale_each_dimension(objects=100, anchors=9000, classes=120)
    columns = {name: _measure_assigners(**size) for name, size in sizes.items()}
    _print_table("100 objects, 9,000 anchors, 120 classes: ms; MB", columns)


def _measure_assigners(objects: int, anchors: int, classes: int) -> dict[str, str]:
    # The default grid has 21 anchors per 32 x 32 pixels.
    side = 32 * round((anchors / 21) ** 0.5)
    scene = scenes.make_dense_scene((side, side), objects, seed=3, class_count=classes)
    cells = {}
    for name, assigner in oj.ASSIGNERS.items():
        timing = time_jax(name, assigner.assign, scene, min_seconds=0.1)
        cells[name] = f"{timing.seconds * 1e3:.1f}; {timing.megabytes:.0f}"
    return cells


def benchmark_stress() -> None:
    """Measure how each reader and command scales with images, objects and classes."""
    columns = {}
    for name, size in _scale_each_dimension(images=2000, objects=10, classes=120).items():
        with tempfile.TemporaryDirectory() as directory:
            _write_dataset(Path(directory), **size)
            columns[name] = _measure_commands(Path(directory))
    _print_table("2,000 images, 10 objects each, 120 classes: s; GB", columns)


def _measure_commands(directory: Path) -> dict[str, str]:
    """Run each reader, and each command with an empty compilation cache."""
    cells = {
        f"open_training, {layout}": f"{_time_open_training(directory / layout):.2f}"
        for layout in ("coco", "voc", "yolo")
    }
    data_arguments = ["--data", directory / "coco"]
    run_directory = directory / "train"
    cache_directory = directory / "cache"
    train_arguments = ["fcos-mini", *data_arguments, "--steps", 20, "--pictures", 0]
    train_arguments += ["--set", "detector.min_score=0"]
    commands = {
        "inspect": [directory / "coco"],
        "train": train_arguments,
        "compare": [*train_arguments, "--assigners", "fcos", "--seeds", 0],
        "eval": [run_directory, *data_arguments],
        "score": [directory / "eval/detections.json", *data_arguments],
        "predict": [run_directory, directory / "coco/images"],
        "explain": [run_directory, *data_arguments, "--images", 1],
        "export": [run_directory],
    }
    for name, arguments in commands.items():
        cells[name] = _measure_command(
            [name, *arguments, "--out", directory / name], cache_directory
        )
        shutil.rmtree(cache_directory, ignore_errors=True)
    return cells


def _time_open_training(path: Path) -> float:
    def open_and_discard() -> None:
        oj.open_training(path)

    return time_call("", open_and_discard, min_seconds=0).seconds


def _measure_command(arguments: list[object], cache_directory: Path) -> str:
    command = [sys.executable, "-m", "ota_jax.cli.main", *map(str, arguments)]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache_directory)}
    start_time = time.perf_counter()
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    resource.prlimit(process.pid, resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        return "failed"
    return f"{time.perf_counter() - start_time:.1f}; {usage.ru_maxrss / 1e6:.1f}"


def _write_dataset(directory: Path, images: int, objects: int, classes: int) -> None:
    """Write one dataset in the three layouts. Every image is a symlink to the same file."""
    rng = np.random.default_rng(5)
    class_names = [f"class {i}" for i in range(classes)]
    noise = PIL.Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8))
    noise.resize((WIDTH, HEIGHT)).save(directory / "image.jpg")
    for name in IMAGE_DIRECTORIES:
        (directory / name).mkdir(parents=True)
    (directory / "yolo/classes.txt").write_text("\n".join(class_names))
    annotations = []
    for i in range(images):
        for name in IMAGE_DIRECTORIES:
            (directory / name / f"{i}.jpg").symlink_to(directory / "image.jpg")
        boxes, labels = scenes.sample_objects(rng, (HEIGHT, WIDTH), objects, classes)
        voc_tags = [f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"]
        yolo_lines = []
        for (x1, y1, x2, y2), label in zip(boxes.round().tolist(), labels.tolist(), strict=True):
            annotations.append(
                {"image_id": i, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            )
            box = f"<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
            voc_tags.append(
                f"<object><name>{class_names[label]}</name><bndbox>{box}</bndbox></object>"
            )
            center = f"{(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT}"
            yolo_lines.append(f"{label} {center} {(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}")
        (directory / f"voc/{i}.xml").write_text(f"<annotation>{''.join(voc_tags)}</annotation>")
        (directory / f"yolo/{i}.txt").write_text("\n".join(yolo_lines))
    size = {"height": HEIGHT, "width": WIDTH}
    coco = {
        "images": [{"id": i, "file_name": f"{i}.jpg"} | size for i in range(images)],
        "categories": [{"id": i, "name": name} for i, name in enumerate(class_names)],
        "annotations": annotations,
    }
    (directory / "coco/instances.json").write_text(json.dumps(coco))
