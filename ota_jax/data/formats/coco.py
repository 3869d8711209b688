"""COCO JSON: instances, and panoptic segments."""

import codecs
import posixpath
from functools import partial
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from etils import epath

from ota_jax.data import images
from ota_jax.data.builder import ObjectColumns, build_dataset
from ota_jax.data.dataset import AnnotationIssue, Category, Dataset, ImageInfo
from ota_jax.data.formats.files import FileIndex, Split, infer_split, read_annotation_file
from ota_jax.data.formats.resolver import ImageResolver, NameGroup
from ota_jax.data.identity import get_stem, normalize_id, remove_extension
from ota_jax.errors import InputError, require
from ota_jax.geometry.resizing import Size

OTHER_TASKS = "captions", "person_keypoints", "stuff", "image_info"


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str = ""
    height: float | None = None
    width: float | None = None


class _Object(msgspec.Struct, gc=False):
    category_id: int | str
    bbox: tuple[float, float, float, float]
    image_id: int | str = ""
    id: int | str | None = None
    iscrowd: bool | float | None = False
    area: float | None = None
    attributes: Any = None


class _SegmentedImage(msgspec.Struct):
    image_id: int | str
    file_name: str
    segments_info: list[_Object]


class _Category(msgspec.Struct):
    id: int | str
    name: str
    supercategory: str | None = None
    isthing: bool = True


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: msgspec.Raw = msgspec.Raw(b"[]")
    """Decoded only for the splits that are read."""


def decode_json(data: Any, schema: Any, path: epath.Path, json_path: str = "$") -> Any:
    """Decode the part `json_path` of a JSON file. Numbers may be written as strings."""
    try:
        return msgspec.json.decode(data, type=schema, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        cause = str(error).replace("`$", f"`{json_path}")
        raise InputError(f"{path} cannot be read: {cause}.") from None


def read_json_bytes(path: epath.Path) -> bytes:
    """Return a JSON file without any byte order mark."""
    return read_annotation_file(path).removeprefix(codecs.BOM_UTF8)


def _read_file(path: epath.Path) -> _File | InputError | None:
    """Return a COCO file, the error of a damaged one, or None for any other JSON file."""
    data = read_json_bytes(path)
    try:
        return decode_json(data, _File, path)
    except InputError as error:
        try:
            is_coco = {"images", "categories"} <= decode_json(data, dict[str, Any], path).keys()
        except InputError:
            is_coco = data.lstrip()[:1] != b"[" and (
                b'"images"' in data or b'"annotations"' in data
            )
        return (
            error if is_coco or path.name.lower().startswith(("instances", "panoptic_")) else None
        )


def find_splits(index: FileIndex, names: list[str], panoptic: bool) -> dict[str, Split]:
    """Return the splits in these JSON files."""
    names = [name for name in names if not get_stem(name).lower().startswith(OTHER_TASKS)] or names
    names = [name for name in names if ("panoptic" in name.lower()) == panoptic] or names
    file_names: dict[str, str] = {}
    contents: dict[str, _File | InputError] = {}
    for name in names:
        if content := _read_file(index.get_path(name)):
            split = infer_split(remove_extension(name)) or "all"
            require(
                file_names.setdefault(split, name) == name,
                f"{index.root} has two annotation files for the split {split!r}: "
                f"{file_names[split]} and {name}. Name one of them, or move the other away.",
            )
            contents[split] = content
    if not contents:
        return {}
    groups = [
        NameGroup(
            posixpath.dirname(file_names[split]),
            [image.file_name for image in content.images] if isinstance(content, _File) else [],
            infer_split(split),
        )
        for split, content in contents.items()
    ]
    resolver = ImageResolver(index)
    resolved = resolver.resolve(groups)
    index.issues += resolver.issues
    return {
        split: Split(
            [paths[name] for name in group.names if name in paths],
            partial(_read_split, index, file_names[split], contents, split, paths, panoptic),
        )
        for split, group, paths in zip(contents, groups, resolved, strict=True)
    }


def _read_split(
    index: FileIndex,
    name: str,
    contents: dict[str, _File | InputError],
    split: str,
    image_paths: dict[str, str],
    panoptic: bool,
) -> Dataset:
    """Decode one annotation file. From a panoptic file, a box detector gets the things."""
    path = index.get_path(name)
    content = contents.pop(split, None) or _read_file(path)
    if not isinstance(content, _File):
        raise content or InputError(f"{path} has changed.")
    objects, masks = _decode_objects(path, content, panoptic)
    content.annotations = msgspec.Raw()  # Frees the file's buffer.
    issues = []
    image_infos = []
    for image in content.images:
        image_id = normalize_id(image.id)
        image_name = image_paths.get(image.file_name)
        source = None if image_name is None else index.get_location(image_name)
        size = images.get_declared_size(image.height, image.width, source)
        segments = None
        if image_id in masks:
            mask_path, segment_ids = masks[image_id]
            segments = partial(decode_segments, mask_path, segment_ids, size, mask_path)
        elif panoptic:
            issues.append(AnnotationIssue(f"{path}, image {image.id}", "it has no segments"))
        identity = image_name or image.file_name
        image_infos.append(ImageInfo(image_id, identity, size, source, segments, image.file_name))
    classes = _build_classes(path, content.categories, objects, things_only=not panoptic)
    index_by_id = _index_unique(path, "image", [info.id for info in image_infos])
    label_by_id = _index_unique(path, "category", [category.id for category in classes])

    def locate(annotation: _Object) -> str:
        return f"{path}, annotation {annotation.id} of image {annotation.image_id}"

    indices = _lookup_ids([item.image_id for item in objects], index_by_id)
    for row in np.flatnonzero(indices < 0):
        issues.append(AnnotationIssue(locate(objects[row]), "no image has that id"))
    objects = [item for item, image in zip(objects, indices.tolist(), strict=True) if image >= 0]
    for item in objects:
        if item.attributes and (issue := _apply_rotation(item)):
            issues.append(issue._replace(location=locate(item)))
    boxes = np.fromiter(chain.from_iterable(item.bbox for item in objects), float).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    columns = ObjectColumns(
        image_indices=indices[indices >= 0],
        boxes=boxes,
        labels=_lookup_ids([item.category_id for item in objects], label_by_id),
        crowd=[bool(item.iscrowd) for item in objects],
        areas=[item.area or np.nan for item in objects],
    )
    return build_dataset(
        str(path), classes, image_infos, columns, lambda i: locate(objects[i]), issues
    )


def _apply_rotation(item: _Object) -> AnnotationIssue | None:
    """Replace a box that CVAT stores with a `rotation` about its center by its enclosing box."""
    degrees = item.attributes.get("rotation") if isinstance(item.attributes, dict) else None
    if not isinstance(degrees, int | float) or degrees % 180 == 0:
        return None
    x, y, width, height = item.bbox
    cos, sin = np.abs([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]).round(12)
    new_width = width * cos + height * sin
    new_height = width * sin + height * cos
    item.bbox = x + (width - new_width) / 2, y + (height - new_height) / 2, new_width, new_height
    return AnnotationIssue("", "the rotated box is replaced by its enclosing box", fatal=False)


def _lookup_ids(ids: list[int | str], indices: dict[int | str, int]) -> np.ndarray:
    """Return the index of each id, or -1."""
    by_raw_id = {value: indices.get(normalize_id(value), -1) for value in set(ids)}
    return np.fromiter(map(by_raw_id.__getitem__, ids), int, len(ids))


def _index_unique(path: epath.Path, noun: str, ids: list[int | str]) -> dict[int | str, int]:
    indices: dict[int | str, int] = {}
    for index, value in enumerate(ids):
        if indices.setdefault(value, index) != index:
            raise InputError(f"{path}: the {noun} {value!r} is listed twice.")
    return indices


def _build_classes(
    path: epath.Path, categories: list[_Category], objects: list[_Object], things_only: bool
) -> list[Category]:
    used_ids = set(map(normalize_id, {item.category_id for item in objects}))
    parents = {category.supercategory for category in categories}
    if categories and normalize_id(categories[0].id) not in used_ids:
        # Roboflow's parent, with id 0, may have the name of a class.
        is_repeated = any(other.name == categories[0].name for other in categories[1:])
        categories = categories[1:] if is_repeated and categories[0].id == 0 else categories
    classes = [
        Category(category.name.strip(), normalize_id(category.id), category.isthing)
        for category in categories
        if category.isthing or not things_only
        # Roboflow lists the parent of all classes as a class.
        if normalize_id(category.id) in used_ids
        or category.supercategory != "none"
        or category.name not in parents
    ]
    _index_unique(path, "category", [category.key for category in classes])
    return sorted(classes, key=lambda category: (isinstance(category.id, str), category.id))


def _decode_objects(
    path: epath.Path, content: _File, panoptic: bool
) -> tuple[list[_Object], dict[int | str, tuple[epath.Path, list[int]]]]:
    """Return the objects and, if `panoptic`, each image's PNG file and segment ids."""
    data = memoryview(content.annotations)
    if b'"segments_info"' not in data[: 1 << 16].tobytes():
        require(not panoptic, f"{path} has no panoptic segments, which this model needs.")
        return decode_json(data, list[_Object] | None, path, "$.annotations") or [], {}
    stuff_ids = {normalize_id(item.id) for item in content.categories if not item.isthing}
    objects = []
    masks = {}
    for image in decode_json(data, list[_SegmentedImage], path, "$.annotations"):
        for segment in image.segments_info:
            segment.image_id = image.image_id
            if panoptic or normalize_id(segment.category_id) not in stuff_ids:
                objects.append(segment)
        if panoptic:
            segment_ids = [int(segment.id or 0) for segment in image.segments_info]
            masks[normalize_id(image.image_id)] = (
                path.with_suffix("") / image.file_name,
                segment_ids,
            )
    return objects, masks


def decode_segments(png: images.Encoded, ids: list[int], size: Size, name: object) -> np.ndarray:
    """Return each pixel's index in a list of segment ids, or -1."""
    colors = images.read_image(png, size, name=name).astype(np.int32) @ np.array([1, 256, 256**2])
    segments = np.full(size, -1, np.int16)
    for index, segment_id in enumerate(ids):
        segments[colors == segment_id] = index
    require(not colors[segments < 0].any(), f"{name} holds a segment that is not annotated.")
    return segments
