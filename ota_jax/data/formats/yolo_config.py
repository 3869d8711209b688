"""What a YOLO data set declares: class lists, and the splits and keypoints of `data.yaml`."""

import os
import posixpath
import re
from collections import defaultdict
from typing import Any, NamedTuple

import yaml

from ota_jax.data.formats.files import SPLIT_NAMES, FileIndex, read_lines, read_text
from ota_jax.data.formats.resolver import FOREIGN_PATH, replace_component
from ota_jax.data.identity import get_stem, normalize_path, split_path
from ota_jax.data.images import IMAGE_EXTENSIONS
from ota_jax.errors import InputError, require
from ota_jax.runtime import storage

YAML_EXTENSIONS = ".yaml", ".yml"
CLASS_LIST_ENDINGS = ".names", ".labels", "classes.txt"


class Config(NamedTuple):
    """A `data.yaml`, or a plain list of class names."""

    name: str
    directory: str
    """The directory that it describes."""
    class_names: list[str]
    entries: dict[str, list[str]]
    """The directories and list files of each declared split, as written."""
    base: str = ""
    """The value of `path`."""
    keypoint_value_count: int = 0


def read_configs(index: FileIndex, names: list[str]) -> list[Config]:
    """Return the one config of each directory that has any, shallowest first."""
    by_directory = defaultdict[str, list[Config]](list)
    for name in names:
        if config := _read_config(index, name):
            by_directory[config.directory].append(config)
    configs = []
    for candidates in by_directory.values():
        candidates = [
            c for c in candidates if c.name.lower().endswith(YAML_EXTENSIONS)
        ] or candidates
        candidates = [
            c for c in candidates if get_stem(c.name).lower() in ("data", "obj")
        ] or candidates
        for other in candidates:
            require(
                other[1:] == candidates[0][1:],
                f"{index.root} has {candidates[0].name} and {other.name}, which declare different "
                "classes or splits. Name one of them.",
            )
        configs.append(candidates[0])
    return sorted(configs, key=lambda config: config.name.count("/"))


def _read_config(index: FileIndex, name: str) -> Config | None:
    path = index.get_path(name)
    if name.lower().endswith(CLASS_LIST_ENDINGS):
        return Config(name, posixpath.dirname(name), read_lines(path), {})
    text = read_text(path)
    if "names" not in text:
        return None
    try:  # As strings, or the classes "no" and "007" would become False and 7.
        content = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    class_names = content.get("names") if isinstance(content, dict) else None
    if isinstance(class_names, dict):
        keys = list(map(str, range(len(class_names))))
        require(class_names.keys() == set(keys), f"{path}: names must count from 0, without gaps.")
        class_names = [class_names[key] for key in keys]
    if not isinstance(class_names, list):
        return None

    def get_strings(key: str) -> list[str]:
        value: Any = content.get(key, [])
        values = value if isinstance(value, list) else [value]
        require(
            all(isinstance(item, str) for item in values),
            f"{path}: {key} must be a value or a list of values.",
        )
        return [item for item in values if item not in ("", "null", "~")]

    shape = get_strings("kpt_shape") or ["0", "0"]
    require(
        len(shape) == 2 and all(map(str.isdecimal, shape)),
        f"{path}: kpt_shape must be [keypoints, values per keypoint], got {shape}.",
    )
    entries = {SPLIT_NAMES[key]: get_strings(key) for key in content if key in SPLIT_NAMES}
    return Config(
        name,
        posixpath.dirname(name),
        [str(class_name).strip() for class_name in class_names],
        {split: paths for split, paths in entries.items() if paths},
        next(iter(get_strings("path")), ""),
        int(shape[0]) * int(shape[1]),
    )


def _find_path(index: FileIndex, directory: str, written_path: str) -> str | None:
    """Return the name of an existing file or directory, given its path from `directory`."""
    path = os.path.expanduser(written_path.replace("\\", "/"))  # noqa: PTH111
    if "://" in path and not storage.is_url(path):
        return None
    name = index.get_name(path if "://" in path else posixpath.join(directory, path))
    if index.get_path(name).exists():
        return name
    return index.directories.get(normalize_path(name))


def find_base(index: FileIndex, config: Config) -> str:
    """Return the directory that the entries are relative to: `path` if they are there."""
    for directory in (config.directory, os.getcwd()) if config.base else ():  # noqa: PTH109
        base = _find_path(index, directory, config.base)
        if base is not None and has_entries(index, base, config):
            return base
    return config.directory


def has_entries(index: FileIndex, directory: str, config: Config) -> bool:
    """Return whether any of the declared directories or list files is in `directory`."""
    entries = [entry for paths in config.entries.values() for entry in paths]
    return any(_find_path(index, directory, entry) for entry in entries)


def resolve_entries(index: FileIndex, config: Config) -> dict[str, str | None]:
    """Return the directory or list file that each entry names, or None. Directories are indexed."""
    base = find_base(index, config)
    resolved = {e: _find_path(index, base, e) for paths in config.entries.values() for e in paths}
    for entry, name in resolved.items():
        # Roboflow writes ../train/images for the train/images beside its data.yaml.
        if name is not None and not config.base and re.fullmatch(r"\.\./\w+/images/?", entry):
            local = _find_path(index, base, entry.removeprefix("../"))
            if local is not None and local not in resolved.values():
                resolved[entry] = local
                index.warn(config.name, f"{entry} is read as {local}, although {name} exists too")
    for entry, name in resolved.items():
        if name is None:
            first_component = next(iter(split_path(entry)), "")
            if FOREIGN_PATH.match(entry) or _find_path(index, base, first_component) is None:
                resolved[entry] = _search_entry(index, base, entry, resolved)
        elif index.get_path(name).is_dir():
            index.add_directory(name)
            image_directory = replace_component(name, ["labels"], "images")
            if index.get_path(image_directory).is_dir() and not any(
                image.startswith(f"{name}/") for image in index.list_files(IMAGE_EXTENSIONS)
            ):
                resolved[entry] = image_directory
                index.add_directory(image_directory)
            label_directory = replace_component(name, ["images"], "labels")
            if index.get_path(label_directory).is_dir():
                index.add_directory(label_directory)
    return resolved


def _search_entry(
    index: FileIndex, base: str, entry: str, resolved: dict[str, str | None]
) -> str | None:
    """Return the unique longest suffix match of a foreign path, unless another entry covers it."""
    directories = set(map(posixpath.dirname, index.list_files(IMAGE_EXTENSIONS)))
    for _ in range(max((directory.count("/") for directory in directories), default=0)):
        directories |= set(map(posixpath.dirname, directories))
    names = index.list_files([".txt"]) if entry.lower().endswith(".txt") else directories
    prefix = f"{base}/" if base else ""
    parts = split_path(entry)
    others = [split_path(other) for other in resolved if split_path(other) != parts]
    for start in range(len(parts)):
        suffix = parts[start:]
        if any(other[-len(suffix) :] == suffix for other in others):
            break
        matches = [
            name
            for name in names
            if name.startswith(prefix) and split_path(name)[-len(suffix) :] == suffix
        ]
        matches = [name for name in matches if split_path(name[len(prefix) :]) == suffix] or matches
        if matches:
            return matches[0] if len(matches) == 1 else None
    return None
