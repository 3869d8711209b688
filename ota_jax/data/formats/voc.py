"""Pascal VOC XML: one file per image."""

import posixpath
import re
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

from lxml import etree

from ota_jax.data import images
from ota_jax.data.builder import DatasetBuilder
from ota_jax.data.dataset import Category, Dataset, ImageInfo
from ota_jax.data.formats.files import (
    SPLIT_NAMES,
    FileIndex,
    Split,
    infer_split,
    read_annotation_file,
    read_lines,
)
from ota_jax.data.formats.resolver import ImageResolver, NameGroup, is_mask, split_extension
from ota_jax.data.identity import (
    get_stem,
    list_suffixes,
    normalize_id,
    remove_extension,
    summarize_names,
)
from ota_jax.errors import InputError

# Lists such as cat_train.txt belong to the classification task.
SPLIT_LIST = re.compile(r"(.*/|)imagesets/main/([^/_]+)\.txt", re.IGNORECASE)
FALLBACK_LIST = re.compile(rf"(?:imagesets/)?({'|'.join(SPLIT_NAMES)})\.txt", re.IGNORECASE)


class _Object(NamedTuple):
    name: str
    is_difficult: bool
    boxes: list[dict[str, str]]


class _Annotation(NamedTuple):
    file_name: str = ""
    size: tuple[str | None, str | None] = (None, None)
    objects: tuple[_Object, ...] = ()
    error: str | None = None


def _get_texts(element: Any) -> dict[str, str]:
    return {child.tag.lower(): (child.text or "").strip() for child in element.iterchildren("*")}


def _parse_file(index: FileIndex, name: str) -> _Annotation | None:
    """Return an annotation, or None for XML of another kind. lxml decodes the declared encoding."""
    try:
        root = etree.fromstring(read_annotation_file(index.get_location(name)).lstrip())
    except etree.XMLSyntaxError as error:
        return _Annotation(error=f"not valid XML ({error.msg})")
    if root.tag.lower() != "annotation":
        return None
    file_name = ""
    size = {}
    objects = []
    for child in root.iterchildren("*"):
        tag = child.tag.lower()
        if tag == "filename":
            file_name = (child.text or "").strip()
        elif tag == "size":
            size = _get_texts(child)
        elif tag == "object":
            texts = _get_texts(child)
            boxes = [
                _get_texts(box) for box in child.iterchildren("*") if box.tag.lower() == "bndbox"
            ]
            is_difficult = texts.get("difficult", "").lower() in ("1", "true")
            objects.append(_Object(texts.get("name", ""), is_difficult, boxes))
    return _Annotation(file_name, (size.get("height"), size.get("width")), tuple(objects))


def find_splits(index: FileIndex, names: list[str]) -> dict[str, Split]:
    """Return the splits in these XML files."""
    parsed = zip(names, index.map_files(partial(_parse_file, index), names), strict=True)
    files = {name: annotation for name, annotation in parsed if annotation}
    valid_files = {name: annotation for name, annotation in files.items() if not annotation.error}
    if not valid_files:
        for name, annotation in files.items():
            index.warn(name, annotation.error or "")
        return {}
    spellings = {item.name for annotation in files.values() for item in annotation.objects}
    name_by_key = {name.casefold(): name for name in sorted(spellings - {""}, reverse=True)}
    classes = [Category(name_by_key[key], label) for label, key in enumerate(sorted(name_by_key))]
    image_paths = _find_images(index, valid_files)
    if len(names) > 1:
        labeled = {index.file_ids.get(image) for image in image_paths.values()}
        if unlabeled := [
            image
            for image in index.list_files(images.IMAGE_EXTENSIONS)
            if index.file_ids[image] not in labeled and not is_mask(image)
        ]:
            index.warn("", f"images without an XML file are left out: {summarize_names(unlabeled)}")
    return {
        split: Split(
            [image_paths[name] for name in members if name in image_paths],
            partial(_read_split, index, split, members, files, image_paths, classes),
        )
        for split, members in _assign_splits(index, list(files), image_paths).items()
    }


def _get_own_image_name(name: str, annotation: _Annotation) -> str:
    return get_stem(name) + split_extension(annotation.file_name)[1]


def _find_images(index: FileIndex, files: dict[str, _Annotation]) -> dict[str, str]:
    """Return each file's image. Its own stem has priority: renaming leaves `<filename>` stale."""
    resolver = ImageResolver(index)
    image_paths = {}
    for use_own_stem in True, False:
        by_directory = defaultdict[str, dict[str, str]](dict)
        for name, annotation in files.items():
            own_name = _get_own_image_name(name, annotation)
            if name not in image_paths and (use_own_stem or annotation.file_name != own_name):
                image_name = own_name if use_own_stem else annotation.file_name
                by_directory[posixpath.dirname(name)][name] = image_name
        groups = [
            NameGroup(directory, list(members.values()), infer_split(directory), is_per_image=True)
            for directory, members in by_directory.items()
        ]
        taken = set() if use_own_stem else set(image_paths.values())
        for members, paths in zip(by_directory.values(), resolver.resolve(groups), strict=True):
            for name, image_name in members.items():
                if image_name in paths and paths[image_name] not in taken:
                    image_paths[name] = paths[image_name]
    index.issues += resolver.issues
    return image_paths


def _assign_splits(
    index: FileIndex, names: list[str], image_paths: dict[str, str]
) -> dict[str, list[str]]:
    """Return each split's files: by the lists of their own set, or else by their directories."""
    lists_by_set = defaultdict[str, list[tuple[str, str]]](list)
    for list_name in index.list_files([".txt"]) if len(names) > 1 else ():
        if match := SPLIT_LIST.fullmatch(list_name):
            lists_by_set[match[1]].append((list_name, infer_split(match[2]) or match[2].lower()))
    has_split_directories = any(infer_split(posixpath.dirname(name)) for name in names)
    if not lists_by_set and not has_split_directories and len(names) > 1:
        stems = set(map(get_stem, names))
        for list_name in index.list_files([".txt"]):
            if match := FALLBACK_LIST.fullmatch(list_name):
                entries = read_lines(index.get_path(list_name))
                if entries and all(
                    split_extension(e)[0].rpartition("/")[2] in stems for e in entries
                ):
                    lists_by_set[""].append((list_name, SPLIT_NAMES[match[1].lower()]))
                else:
                    index.warn(list_name, "it is not a list of the XML files, and is ignored")
    members_by_set = defaultdict[str | None, list[str]](list)
    for name in names:
        prefixes = [name[: end + 1] for end, character in enumerate(name) if character == "/"]
        prefix = next((p for p in reversed(["", *prefixes]) if p in lists_by_set), None)
        members_by_set[prefix].append(name)
    splits = defaultdict[str, dict[str, None]](dict)
    for name in members_by_set[None]:
        image_split = infer_split(posixpath.dirname(image_paths.get(name, "")))
        splits[infer_split(posixpath.dirname(name)) or image_split or "all"][name] = None
    for prefix, lists in lists_by_set.items():
        by_suffix = defaultdict(list)
        for name in members_by_set[prefix]:
            for suffix in list_suffixes(remove_extension(name.removeprefix(prefix))):
                by_suffix[suffix].append(name)
        listed = set()
        for list_name, split in lists:
            for entry in read_lines(index.get_path(list_name)):
                name = _find_listed_file(by_suffix, entry, index.get_location(list_name))
                splits[split][name or f"{prefix}Annotations/{entry}.xml"] = None
                listed.add(name)
        if unlisted := [name for name in members_by_set[prefix] if name not in listed]:
            index.warn(prefix, f"left out, as no split lists them: {summarize_names(unlisted)}")
    return {split: list(members) for split, members in splits.items()}


def _find_listed_file(by_suffix: dict[str, list[str]], entry: str, list_path: object) -> str | None:
    """Return the XML file of a list entry. Leading directories may be those of another layout."""
    for suffix in list_suffixes(f"annotations/{split_extension(entry)[0]}"):
        if names := by_suffix.get(suffix):
            if len(names) > 1:
                raise InputError(f"{list_path}: {entry} could be {names[0]} or {names[1]}.")
            directory = suffix.rpartition("/")[0]
            is_nested = len(list_suffixes(names[0].lower().partition("annotations/")[2])) > 1
            return None if "/" in entry and not directory and is_nested else names[0]
    return None


def _read_split(
    index: FileIndex,
    split: str,
    members: list[str],
    files: dict[str, _Annotation],
    image_paths: dict[str, str],
    classes: list[Category],
) -> Dataset:
    builder = DatasetBuilder(f"{index.root} ({split})")
    label_by_key = {category.key: label for label, category in enumerate(classes)}
    for name in members:
        location = index.get_location(name)
        annotation = files.get(
            name, _Annotation(error=f"it is listed in {split} but was not found")
        )
        if annotation.error:
            builder.add_error(location, annotation.error)
            continue
        source = index.get_location(image_paths[name]) if name in image_paths else None
        try:
            height, width = (float(side or 0) for side in annotation.size)
            size = images.get_declared_size(height, width, source)
        except ValueError as error:
            builder.add_error(location, error)
            continue
        image_name = image_paths.get(name) or _get_own_image_name(name, annotation)
        builder.add_image(ImageInfo(normalize_id(get_stem(name)), image_name, size, source))
        for number, item in enumerate(annotation.objects, 1):
            object_location = f"{location}, object {number}"
            for sides in item.boxes or [{}]:
                try:
                    box = [float(sides.get(key, "")) for key in ("xmin", "ymin", "xmax", "ymax")]
                except ValueError:
                    message = "bndbox needs xmin, ymin, xmax and ymax as numbers"
                    builder.add_error(object_location, message)
                else:
                    label = label_by_key.get(item.name.casefold(), -1)
                    builder.add_object(object_location, box, label, item.is_difficult)
    return builder.build(classes)
