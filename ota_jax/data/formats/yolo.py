"""YOLO text: one file per image, with a class and a normalized center and size on each line."""

import math
import posixpath
from functools import partial

from ota_jax.data import images
from ota_jax.data.builder import DatasetBuilder
from ota_jax.data.dataset import Category, Dataset, ImageInfo
from ota_jax.data.formats.files import (
    FileIndex,
    Split,
    read_text,
)
from ota_jax.data.formats.yolo_config import Config
from ota_jax.data.formats.yolo_layout import Layout
from ota_jax.data.identity import get_stem, normalize_id, summarize_names
from ota_jax.errors import InputError, require
from ota_jax.geometry.resizing import Size

UNKNOWN_SIZE = 1000, 1000
"""Lets the objects of a missing image be counted."""


def find_splits(index: FileIndex, configs: list[Config]) -> dict[str, Split]:
    """Return the splits of the data set that `configs` describe."""
    classes: dict[str, Category] = {}
    labels_by_config = {}
    for config in configs:
        keys = [class_name.casefold() for class_name in config.class_names]
        require(len(set(keys)) == len(keys), f"{config.name}: two classes have the same name.")
        if classes and (new_keys := [key for key in keys if key not in classes]):
            message = f"it adds classes to those of {configs[0].name}: {summarize_names(new_keys)}"
            index.warn(config.name, message)
        main_keys = [class_name.casefold() for class_name in configs[0].class_names]
        is_prefix = main_keys[: len(keys)] == keys
        if not (is_prefix or set(keys) - set(main_keys)):
            message = f"it numbers the classes differently from {configs[0].name}"
            index.warn(config.name, f"{message}, and applies to the labels in its directory")
        for key, class_name in zip(keys, config.class_names, strict=True):
            classes.setdefault(key, Category(class_name, len(classes)))
        keys = main_keys if is_prefix else keys  # labelImg lists only the classes used so far.
        labels_by_config[config.name] = {i: int(classes[key].id) for i, key in enumerate(keys)}
    layout = Layout(index, configs)
    read_split = partial(_read_split, layout, list(classes.values()), labels_by_config)
    return {
        split: Split(names, partial(read_split, split, names))
        for split, names in layout.assign_splits().items()
    }


def _read_split(
    layout: Layout,
    classes: list[Category],
    labels_by_config: dict[str, dict[int, int]],
    split: str,
    image_names: list[str],
) -> Dataset:
    index = layout.index
    builder = DatasetBuilder(f"{index.root} ({split})")
    builder.issues += layout.issues.get(split, [])

    def read_files(image: str) -> tuple[ImageInfo, str] | InputError:
        label_file = layout.label_files[image]
        source = index.get_location(image) if image in index.file_ids else None
        try:
            size = images.read_size(source) if source else UNKNOWN_SIZE
            text = read_text(index.get_location(label_file)) if label_file else ""
        except InputError as error:
            return error
        image_id = normalize_id(get_stem(image if source else label_file or image))
        return ImageInfo(image_id, image, size, source), text

    configs_by_directory = {}
    for image, result in zip(image_names, index.map_files(read_files, image_names), strict=True):
        if isinstance(result, InputError):
            builder.add_error(builder.name, result)
            continue
        info, text = result
        builder.add_image(info)
        if not (label_file := layout.label_files[image]):
            continue
        directory = posixpath.dirname(label_file)
        if directory not in configs_by_directory:
            configs_by_directory[directory] = layout.find_configs(label_file, image)
        configs = configs_by_directory[directory]
        labels = labels_by_config[configs[0].name]
        keypoint_value_count = max(config.keypoint_value_count for config in configs)
        for line_number, line in enumerate(text.splitlines(), 1):
            if line.strip():
                location = f"{index.get_location(label_file)}, line {line_number}"
                try:
                    class_index, box = _parse_line(line, info.size, keypoint_value_count)
                except ValueError as error:
                    builder.add_error(location, error)
                else:
                    builder.add_object(location, box, labels.get(class_index, -1))
    return builder.build(classes)


def _parse_line(line: str, size: Size, keypoint_value_count: int) -> tuple[int, tuple[float, ...]]:
    """Return the class and the corners of a box, or of the box around a polygon."""
    class_index, *values = map(float, line.split())
    if keypoint_value_count:
        if len(values) not in (4, 4 + keypoint_value_count):
            raise ValueError(
                f"kpt_shape requires a box and {keypoint_value_count} keypoint values, "
                f"got {len(values)} values"
            )
        values = values[:4]
    hint = ". If these are keypoints, declare kpt_shape" if len(values) > 5 else ""
    if len(values) < 4 or len(values) % 2 or not class_index.is_integer():
        raise ValueError(f"a line must hold a class, and a center and a size or a polygon{hint}")
    if max(values) > 1.5:
        raise ValueError(f"coordinates must be fractions of the image's size, not pixels{hint}")
    if any(map(math.isnan, values)):
        raise ValueError("the box is not made of numbers")
    if len(values) == 4:
        x, y, width, height = values
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    else:
        corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    left, top, right, bottom = corners
    return int(class_index), (left * size[1], top * size[0], right * size[1], bottom * size[0])
