"""COCO and VOC as tensorflow-datasets prepares them, read without TensorFlow."""

import itertools
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource
from etils import epath

from ota_jax.data.builder import ObjectColumns, build_dataset
from ota_jax.data.coco_classes import COCO_CLASSES, PANOPTIC_CLASSES
from ota_jax.data.dataset import Category, Dataset, ImageInfo
from ota_jax.data.formats.coco import decode_segments
from ota_jax.data.formats.files import SPLIT_NAMES
from ota_jax.data.formats.tfds_index import IndexEntry, get_values, load_index, parse_features
from ota_jax.data.identity import get_stem, normalize_id
from ota_jax.errors import require
from ota_jax.runtime.storage import parse_path

DEFAULT_CONFIGS = {"coco": "coco/2017", "voc": "voc/2007"}


def _find_version_directory(root: epath.Path, name: str) -> epath.Path:
    """Return the directory of the newest prepared version, or of the one named after a colon."""
    name, _, version = name.partition(":")
    name = DEFAULT_CONFIGS.get(name, name)
    directories = [
        path.parent for path in (root / name).glob(f"{version or '*'}/dataset_info.json")
    ]
    directories = [path for path in directories if tfds.core.Version.is_valid(path.name)]
    directories = [path for path in directories if any(path.glob("*.array_record*"))]
    require(
        directories,
        f"{name} is not prepared as ArrayRecord in {root} (TFDS_DATA_DIR). Where TensorFlow is "
        f"installed, run: tfds build {name} --file_format=array_record --data_dir={root}",
    )
    return max(directories, key=lambda path: tfds.core.Version(path.name))


def find_splits(name: str, panoptic: bool) -> dict[str, Callable[[], Dataset]]:
    """Return a reader for each split."""
    root = parse_path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    builder = tfds.builder_from_directory(_find_version_directory(root, name))
    features: Any = builder.info.features
    require("objects" in features or "panoptic_objects" in features, f"tfds:{name} has no objects.")
    for feature in "image", "image/filename":
        require(feature in features.keys(), f"tfds:{name} has no feature {feature!r}.")  # noqa: SIM118
    require("panoptic_image" in features or not panoptic, f"tfds:{name} has no panoptic segments.")
    return {
        SPLIT_NAMES.get(split, split): partial(_read_split, root, builder, split, panoptic)
        for split in builder.info.splits
    }


def _get_classes(label: Any) -> tuple[Category, ...]:
    """Return the classes, with COCO's own ids if they are COCO's: TFDS does not store them."""
    for known_classes in COCO_CLASSES, PANOPTIC_CLASSES:
        if label.names in (
            [category.name for category in known_classes],
            list(map(str, range(len(known_classes)))),
        ):
            return known_classes
    return tuple(Category(name, i) for i, name in enumerate(label.names))


def _read_split(root: epath.Path, builder: Any, split: str, panoptic: bool) -> Dataset:
    features = builder.info.features
    objects_key = "panoptic_objects" if "panoptic_objects" in features else "objects"
    classes = [
        category
        for category in _get_classes(features[objects_key]["label"])
        if category.thing or panoptic
    ]
    name = f"tfds:{builder.info.full_name} ({split})"
    shards = builder.info.splits[split].file_instructions
    require(shards, f"{name} has no images.")
    entries = load_index(root, epath.Path(builder.data_dir), shards, objects_key)
    source = ArrayRecordDataSource(shards)
    image_infos = [
        ImageInfo(
            normalize_id(get_stem(entry.name)) if entry.image_id is None else entry.image_id,
            entry.name,
            entry.size,
            partial(_read_feature, source, index, "image"),
            partial(_read_segments, source, index, entry) if panoptic else None,
            checksum=entry.checksum,
        )
        for index, entry in enumerate(entries)
    ]
    counts = [len(entry.labels) for entry in entries]
    image_indices = np.repeat(np.arange(len(entries)), counts)
    # TFDS gives y first, as a fraction of the image. Rounding removes float32's error.
    boxes = _concatenate(entry.boxes for entry in entries).reshape(-1, 4)[:, [1, 0, 3, 2]]
    sizes = np.array([entry.size[::-1] * 2 for entry in entries]).reshape(-1, 4)
    columns = ObjectColumns(
        image_indices,
        (boxes * sizes[image_indices]).round(3),
        _concatenate(entry.labels for entry in entries),
        _concatenate(entry.crowd or [0] * len(entry.labels) for entry in entries),
        _concatenate(entry.areas or [np.nan] * len(entry.labels) for entry in entries),
    )
    # Stuff classes come after the thing classes.
    kept = np.flatnonzero(np.asarray(columns.labels) < len(classes))

    def describe_object(index: int) -> str:
        image_index = image_indices[kept[index]]
        number = kept[index] - np.searchsorted(image_indices, image_index) + 1
        return f"{name}, {entries[image_index].name}, object {number}"

    kept_columns = ObjectColumns._make(np.asarray(column)[kept] for column in columns)
    return build_dataset(name, classes, image_infos, kept_columns, describe_object)


def _concatenate(lists: Iterable[list[Any]]) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(lists), float)


def _read_feature(source: ArrayRecordDataSource, index: int, name: str) -> bytes:
    return get_values(parse_features(source[index]), name)[0]


def _read_segments(source: ArrayRecordDataSource, index: int, entry: IndexEntry) -> np.ndarray:
    png = _read_feature(source, index, "panoptic_image")
    return decode_segments(png, entry.segment_ids, entry.size, f"The segments of {entry.name}")
