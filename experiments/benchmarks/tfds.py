"""Opening a TFDS split with as many records as COCO's training set."""

import os
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import tensorflow_datasets
from array_record.python.array_record_module import ArrayRecordWriter

import ota_jax as oj
from experiments.benchmarks.timing import Timing, print_timings

SHARD_COUNT = 100
RECORDS_PER_SHARD = 1180


def _write_split(directory: Path) -> None:
    types = tensorflow_datasets.features
    objects = {"bbox": types.BBoxFeature(), "label": types.ClassLabel(num_classes=80)}
    features = types.FeaturesDict(
        {
            "image": types.Image(),
            "image/filename": types.Text(),
            "image/id": np.int64,
            "objects": types.Sequence(objects | {"area": np.int64, "is_crowd": np.bool_}),
        }
    )
    pixels = cv2.resize(np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8), (640, 480))
    box = {"bbox": types.BBox(0.1, 0.2, 0.5, 0.6), "label": 3, "area": 900, "is_crowd": False}
    example = {"image": cv2.imencode(".jpg", pixels)[1].tobytes(), "objects": [box] * 7}
    records = [
        features.serialize_example(example | {"image/filename": f"{i}.jpg", "image/id": i})
        for i in range(RECORDS_PER_SHARD)
    ]
    directory.mkdir(parents=True)
    for shard in range(SHARD_COUNT):
        path = directory / f"large-validation.array_record-{shard:05}-of-{SHARD_COUNT:05}"
        writer = ArrayRecordWriter(str(path), "group_size:1")
        for record in records:
            writer.write(record)
        writer.close()
    split = tensorflow_datasets.core.SplitInfo("validation", [RECORDS_PER_SHARD] * SHARD_COUNT, 0)
    tensorflow_datasets.folder_dataset.write_metadata(
        data_dir=directory, features=features, split_infos=[split], check_data=False
    )
    print(f"\n{SHARD_COUNT * RECORDS_PER_SHARD:,} records of {len(records[0]) / 1e3:.0f} kB")


def benchmark_tfds() -> None:
    """Time the first and second open of a split against one pass with TFDS."""
    with tempfile.TemporaryDirectory() as root:
        os.environ["TFDS_DATA_DIR"] = root
        directory = Path(root, "large/1.0.0")
        _write_split(directory)

        def read_with_tfds() -> None:
            builder = tensorflow_datasets.builder_from_directory(directory)
            decoders = {"image": tensorflow_datasets.decode.SkipDecoding()}
            for _ in builder.as_data_source("validation", decoders=decoders):
                pass

        timings = []
        for name, call in {
            "ours, first open": lambda: oj.open_dataset("tfds:large"),
            "ours, second open": lambda: oj.open_dataset("tfds:large"),
            "one pass with TFDS, images not decoded": read_with_tfds,
        }.items():
            start_time = time.perf_counter()
            call()
            seconds = time.perf_counter() - start_time
            timings.append(Timing(name, seconds, seconds))
        print_timings("Opening a TFDS split", timings)
