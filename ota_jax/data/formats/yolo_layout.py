"""The layout of a YOLO data set: each image's label file and splits."""

import posixpath
import re
from collections import Counter, defaultdict
from typing import NamedTuple

from ota_jax.data import images
from ota_jax.data.dataset import AnnotationIssue
from ota_jax.data.formats import yolo_config
from ota_jax.data.formats.files import (
    SPLIT_NAMES,
    FileIndex,
    infer_split,
    read_annotation_file,
    read_lines,
)
from ota_jax.data.formats.resolver import (
    FOREIGN_PATH,
    ImageResolver,
    NameGroup,
    is_mask,
    replace_component,
)
from ota_jax.data.formats.yolo_config import Config
from ota_jax.data.identity import get_stem, remove_extension, summarize_names
from ota_jax.errors import InputError, require

UNSUPPORTED_IMAGE_EXTENSIONS = ".heic", ".heif", ".avif", ".dng", ".mpo", ".pfm"
LABEL_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0*)?([ \t]+[-+.\deE]+){4}")
SPLIT_LIST = re.compile(rf"(?:.*/|)(?:autosplit_)?({'|'.join(SPLIT_NAMES)})\.txt", re.IGNORECASE)


class _ImageList(NamedTuple):
    name: str
    split: str
    base: str
    is_declared: bool


class Layout:
    """Works out each image's label file and splits."""

    def __init__(self, index: FileIndex, configs: list[Config]) -> None:
        self.index = index
        self.configs = {config.directory: config for config in configs}
        self.issues = defaultdict[str, list[AnnotationIssue]](list)
        self._directories = defaultdict[str, list[str]](list)
        self._lists: list[_ImageList] = []
        self._unresolved: list[tuple[str, str, AnnotationIssue]] = []
        self._declared_splits = defaultdict[str, set[str]](set)
        """The splits that are declared in each directory, where names no longer decide."""
        for config in configs:
            self._add_declarations(config)
        self._add_conventional_lists()
        self.label_files = self._pair_labels()
        """The label file of each image. A missing image has a name without an extension."""

    def _add_declarations(self, config: Config) -> None:
        if any(parent in self._declared_splits for parent in _list_parents(config.name)):
            return
        resolved = yolo_config.resolve_entries(self.index, config)
        base = yolo_config.find_base(self.index, config)
        for split, entries in config.entries.items():
            for entry in entries:
                name = resolved[entry]
                if name is None:
                    message = f"{split} names {entry}, which was not found"
                    issue = AnnotationIssue(str(self.index.get_path(config.name)), message)
                    if len(entries) > 1:
                        self.issues[split].append(issue)
                    else:
                        self._unresolved.append((split, entry, issue))
                    continue
                if self.index.get_path(name).is_dir():
                    self._directories[name].append(split)
                else:
                    self._lists.append(_ImageList(name, split, base, is_declared=True))
                self._declared_splits[config.directory].add(split)

    def _add_conventional_lists(self) -> None:
        """Add Darknet's and autosplit's lists, for the splits that no `data.yaml` declares."""
        declared_lists = {image_list.name for image_list in self._lists}
        splits = {
            name: SPLIT_NAMES[match[1].lower()]
            for name in self.index.list_files([".txt"])
            if (match := SPLIT_LIST.fullmatch(name)) and not self._is_label_file(name)
        }
        list_counts = Counter(map(posixpath.dirname, splits))
        for name, split in splits.items():
            directory = posixpath.dirname(name)
            if split == "train" and list_counts[directory] == 1:
                # CVAT calls every export's list train.txt, so the export's directory decides.
                split = infer_split(posixpath.basename(directory)) or split
            is_declared = name in declared_lists or self._is_declared(name, split)
            if split != "trainval" and not is_declared:
                self._lists.append(_ImageList(name, split, directory, is_declared=False))
        for image_list in self._lists:
            self._index_outside_directories(image_list)

    def _index_outside_directories(self, image_list: _ImageList) -> None:
        lines = read_lines(self.index.get_path(image_list.name))
        for directory in {
            posixpath.dirname(line) for line in lines if line.startswith(("/", ".."))
        }:
            name = self.index.get_name(
                posixpath.join(posixpath.dirname(image_list.name), directory)
            )
            for candidate in name, replace_component(name, ["images"], "labels"):
                if self.index.get_path(candidate).is_dir():
                    self.index.add_directory(candidate)

    def _is_declared(self, name: str, split: str) -> bool:
        return any(split in self._declared_splits.get(parent, ()) for parent in _list_parents(name))

    def _is_label_file(self, name: str) -> bool:
        return bool(LABEL_LINE.match(read_annotation_file(self.index.get_path(name))))

    def _pair_labels(self) -> dict[str, str | None]:
        list_names = {image_list.name for image_list in self._lists}
        by_directory = defaultdict[str, list[str]](list)
        for name in self.index.list_files([".txt"]):
            if name not in list_names and posixpath.basename(name).lower() != "classes.txt":
                by_directory[posixpath.dirname(name)].append(name)
        groups = [
            NameGroup(directory, list(map(get_stem, names)), infer_split(directory), True)
            for directory, names in by_directory.items()
        ]
        resolver = ImageResolver(self.index)
        label_files: dict[str, str | None] = dict.fromkeys(
            self.index.list_files(images.IMAGE_EXTENSIONS)
        )
        for names, paths in zip(by_directory.values(), resolver.resolve(groups), strict=True):
            for name in names:
                if image := paths.get(get_stem(name)):
                    self._add_label_file(label_files, image, name)
                elif self._is_label_file(name):
                    image = remove_extension(replace_component(name, ["labels"], "images"))
                    label_files[image] = name
                    resolver.issues += [
                        issue._replace(location=image)
                        for issue in resolver.issues[:100]
                        if issue.location == get_stem(name) != image
                    ]
                elif infer_split(get_stem(name)) and not SPLIT_LIST.fullmatch(name):
                    self.index.warn(
                        name, "it is ignored. If it lists a split, name it in data.yaml"
                    )
                elif paths and not SPLIT_LIST.fullmatch(name):
                    self.index.warn(name, "it has no image and no boxes, and is ignored")
        self.index.issues += [issue for issue in resolver.issues if issue.location in label_files]
        return label_files

    def _add_label_file(self, label_files: dict[str, str | None], image: str, name: str) -> None:
        if (previous := label_files[image]) is None or not self._is_label_file(previous):
            label_files[image] = name
        elif self._is_label_file(name):
            raise InputError(f"{self.index.root}: {previous} and {name} both label {image}.")

    def _read_lists(self) -> dict[str, list[str]]:
        """Return the splits of each listed image."""
        resolver = ImageResolver(self.index, self.label_files)
        groups = []
        for image_list in self._lists:
            lines = read_lines(self.index.get_path(image_list.name))
            is_beside = all(line.startswith(".") for line in lines)
            directory = posixpath.dirname(image_list.name) if is_beside else image_list.base
            groups.append(NameGroup(directory, lines, image_list.split))
        splits_by_image = defaultdict[str, list[str]](list)
        resolved = resolver.resolve(groups)
        other_folds = self._find_other_folds(resolved)
        for image_list, group, paths in zip(self._lists, groups, resolved, strict=True):
            if image_list.base in other_folds:
                continue
            for image in paths.values():
                splits_by_image[image].append(image_list.split)
            if missing := [line for line in group.names if line not in paths]:
                location = str(self.index.get_path(image_list.name))
                message = f"these images were not found: {summarize_names(missing)}"
                issue = AnnotationIssue(location, message, fatal=image_list.is_declared)
                (self.issues[image_list.split] if issue.fatal else self.index.issues).append(issue)
            if paths:
                self._declared_splits[image_list.base].add(image_list.split)
        return splits_by_image

    def _find_other_folds(self, resolved: list[dict[str, str]]) -> set[str]:
        """Return the directories whose lists partition an earlier directory's images again."""
        folds = defaultdict[str, list[set[str]]](list)
        for image_list, paths in zip(self._lists, resolved, strict=True):
            if not image_list.is_declared:
                folds[image_list.base].append(set(paths.values()))
        listed_images: set[str] = set()
        other_folds = set()
        for directory, splits in folds.items():
            fold_images = set().union(*splits) if len(splits) > 1 else set()
            if listed_images.isdisjoint(fold_images):
                listed_images |= fold_images
            else:
                other_folds.add(directory)
                message = (
                    "its lists split the same images again. To use them, name them in data.yaml"
                )
                self.index.warn(directory, message)
        return other_folds

    def assign_splits(self) -> dict[str, list[str]]:
        """Return each split's images: as declared, or else by the names of their directories."""
        splits_by_image = self._read_lists()
        labeled = {posixpath.dirname(image) for image, name in self.label_files.items() if name}
        images_by_split = defaultdict[str, list[str]](list)
        unlabeled = {}
        for image, label_file in self.label_files.items():
            splits = splits_by_image.get(image, [])
            if label_file or not is_mask(image):
                splits += [s for p in _list_parents(image) for s in self._directories.get(p, ())]
            directory = posixpath.dirname(image)
            if not splits and directory not in labeled:
                unlabeled[directory or "."] = None
            elif not splits:
                split = infer_split(directory)
                splits = ["all" if split is None or self._is_declared(image, split) else split]
            for split in dict.fromkeys(splits):
                images_by_split[split].append(image)
        if unlabeled:
            message = "directories without label files are left out"
            self.index.warn("", f"{message}: {summarize_names(unlabeled, limit=10)}")
        if unsupported := self.index.list_files(UNSUPPORTED_IMAGE_EXTENSIONS):
            self.index.warn("", f"these images cannot be decoded: {summarize_names(unsupported)}")
        for split, entry, issue in self._unresolved:
            # Exports declare absent splits and stale paths. Other images must not become the
            # training set in place of the declared ones.
            is_stale = FOREIGN_PATH.match(entry) and images_by_split.keys() == {"all"}
            if split == "train" and split not in images_by_split and not is_stale:
                self.issues[split].append(issue)
            else:
                self.index.issues.append(issue._replace(fatal=False))
        for split in self.issues.keys() - images_by_split.keys():
            images_by_split[split] = []
        return images_by_split

    def find_configs(self, label_file: str, image: str) -> list[Config]:
        """Return the configs that apply to a label file, nearest first."""
        parents = sorted(_list_parents(label_file) + _list_parents(image), key=len, reverse=True)
        configs = [self.configs[parent] for parent in parents if parent in self.configs]
        if configs:
            return configs
        first, *others = self.configs.values()
        for other in others:
            require(
                other.class_names == first.class_names,
                f"{label_file} has no class list of its own, and {first.name} and {other.name} differ.",
            )
        return [first]


def _list_parents(name: str) -> list[str]:
    return ["", *(name[:end] for end, character in enumerate(name) if character == "/")]
