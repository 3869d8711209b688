"""Open a data set by its path, whatever its format."""

import itertools
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from etils import epath

from ota_jax.data import generated
from ota_jax.data.dataset import AnnotationIssue, Dataset
from ota_jax.data.formats import coco, voc, yolo, yolo_config
from ota_jax.data.formats.files import SPLIT_NAMES, FileIndex, Split
from ota_jax.data.identity import summarize_names
from ota_jax.errors import InputError, lookup_choice, require
from ota_jax.runtime.storage import make_absolute, parse_path

type Source = str | os.PathLike[str]
type SplitReaders = dict[str, Callable[[], Dataset]]


def find_splits(source: Source, *, panoptic: bool = False) -> SplitReaders:
    """Return a reader for each split. The images that belong to no split are called "all"."""
    if source == "generated":
        return generated.find_splits(panoptic)
    if str(source).startswith("tfds:"):
        from ota_jax.data.formats import tfds

        return tfds.find_splits(str(source).removeprefix("tfds:"), panoptic)
    index, splits = _find_file_splits(parse_path(source), panoptic)
    issues = (*_check_splits(index, splits), *index.issues)
    return {name: partial(_read_with_issues, split, issues) for name, split in splits.items()}


def _find_file_splits(path: epath.Path, panoptic: bool) -> tuple[FileIndex, dict[str, Split]]:
    require(
        path.exists(), f"{path} does not exist. Give a directory, a file, tfds:NAME or generated."
    )
    root = path
    named_file = None
    if not path.is_dir():  # An annotation file's images are beside it, or beside its directory.
        path = make_absolute(path)
        root = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
        named_file = path.relative_to(root).as_posix()
    index = FileIndex(root)

    def list_files(*extensions: str) -> list[str]:
        if named_file is None:
            return index.list_files(extensions)
        return [named_file] if named_file.lower().endswith(extensions) else []

    splits = coco.find_splits(index, list_files(".json"), panoptic)
    require(
        splits or not panoptic, f"{path} has no COCO panoptic annotations, which this model needs."
    )
    if splits and (xml_names := list_files(".xml")):
        index.warn("", f"COCO JSON is read, and not these XML files: {summarize_names(xml_names)}")
    splits = splits or voc.find_splits(index, list_files(".xml"))
    if splits and named_file:
        return index, {"all": splits.popitem()[1]}
    config_names = list_files(*yolo_config.YAML_EXTENSIONS)
    if splits:
        config_names = [name for name in config_names if name.lower() in ("data.yaml", "data.yml")]
    elif (
        config_names or not named_file
    ):  # A named data.yaml leaves the directories' lists in force.
        config_names += index.list_files(yolo_config.CLASS_LIST_ENDINGS)
    else:
        config_names = list_files(*yolo_config.CLASS_LIST_ENDINGS)
    configs = yolo_config.read_configs(index, config_names)
    if splits and not (configs and configs[0].entries and not panoptic):
        return index, splits
    if splits and ("val" in splits or not index.list_files([".txt"])):
        index.warn(
            configs[0].name, "its splits are not used. Name this file to read the YOLO labels"
        )
        return index, splits
    if configs:
        # With `path`, the root is there and not beside the file.
        base = yolo_config.find_base(index, configs[0])
        if base != configs[0].directory and sum(bool(config.entries) for config in configs) == 1:
            config = configs[0]._replace(base="")
            config_path = make_absolute(index.get_path(config.name))
            is_copy = yolo_config.has_entries(index, config.directory, config)
            index = FileIndex(index.get_path(base))
            if is_copy:
                index.warn(
                    "", f"`path` in {config_path} selects it, and not the copy beside that file"
                )
            class_lists = index.list_files(yolo_config.CLASS_LIST_ENDINGS)
            others = [c for c in yolo_config.read_configs(index, class_lists) if c.directory]
            configs = [
                config._replace(name=index.get_name(str(config_path)), directory=""),
                *others,
            ]
        else:
            index.issues[:] = index.issues if not splits else FileIndex(root).issues
        if splits := yolo.find_splits(index, configs):
            return index, splits
    causes = "".join(f" {issue}." for issue in index.issues[:3])
    raise InputError(
        f"{path} holds no annotations that can be read. The formats that work are COCO JSON, Pascal "
        f"VOC XML, and YOLO text with its classes in data.yaml, obj.names or classes.txt.{causes}"
    )


def _check_splits(index: FileIndex, splits: dict[str, Split]) -> list[AnnotationIssue]:
    """Return the images that are listed twice, shared between splits, or in no split."""
    messages = []
    files = {}
    for name, split in splits.items():
        file_ids = [index.file_ids.get(image, image) for image in split.image_names]
        files[name] = dict(zip(file_ids, split.image_names, strict=True))
        if repeated := [files[name][path] for path, n in Counter(file_ids).items() if n > 1]:
            messages.append(f"{name} has these images more than once: {summarize_names(repeated)}")
    assigned = {path for name in splits.keys() - {"all"} for path in files[name]}
    # Without a training split, "all" is trained on, so its overlap with the others matters.
    compared = [name for name in splits if name != "all" or "train" not in splits]
    for first, second in itertools.combinations(compared, 2):
        shared = [image for path, image in files[first].items() if path in files[second]]
        if shared and {first, second} not in ({"trainval", "train"}, {"trainval", "val"}):
            messages.append(
                f"{len(shared):,} image(s) are in both {first} and {second}: {summarize_names(shared)}"
            )
    unassigned = [image for path, image in files.get("all", {}).items() if path not in assigned]
    if unassigned and "train" in splits:
        names = summarize_names(unassigned)
        messages.append(f"these images are in no split, and only `--split all` reads them: {names}")
    return [AnnotationIssue(str(index.root), message, fatal=False) for message in messages]


def _read_with_issues(split: Split, issues: tuple[AnnotationIssue, ...]) -> Dataset:
    dataset = split.read()
    return replace(dataset, issues=issues + dataset.issues)


def read_split(splits: SplitReaders, name: str) -> Dataset:
    """Read a split by any of its usual names."""
    return lookup_choice("split", SPLIT_NAMES.get(name.lower(), name.lower()), splits)()


def _get_training_split(splits: SplitReaders) -> str:
    known = (name for name in ("train", "all", "trainval", "default") if name in splits)
    return next(known, next(iter(splits)) if len(splits) == 1 else "train")


def _get_validation_split(splits: SplitReaders) -> str | None:
    """Return None if there is no split apart from the training images, so some must be held out."""
    is_separate = "val" in splits and _get_training_split(splits) not in ("val", "trainval")
    return "val" if is_separate else None


def is_annotation_file(source: Source) -> bool:
    """Return whether a source names one COCO or VOC file."""
    return str(source).lower().endswith((".json", ".xml")) and parse_path(source).is_file()


def open_training(
    source: Source, split: str | None = None, *, panoptic: bool = False
) -> tuple[Dataset, Dataset]:
    """Return the training split and the validation split, which is held out if there is none."""
    splits = find_splits(source, panoptic=panoptic)
    train = read_split(splits, _get_training_split(splits)).validate()
    split = split or _get_validation_split(splits)
    return (train, read_split(splits, split).validate()) if split else train.hold_out()


def open_dataset(
    source: Source, split: str | None = None, *, panoptic: bool = False, pixels: bool = True
) -> Dataset:
    """Return a split: by default the one that training validates on.

    Args:
        source: A directory in COCO, VOC or YOLO layout, an annotation file, `tfds:NAME` or
            `generated`. One file, or a directory with only a validation or a test split, is
            returned whole.
        split: The name of another split.
        panoptic: Whether to read segments and stuff classes.
        pixels: Whether the image files must be present.
    """
    splits = find_splits(source, panoptic=panoptic)
    if not split and len(splits) == 1:
        is_whole = splits.keys() & {"val", "test"} or is_annotation_file(source)
        split = next(iter(splits)) if is_whole else None
    split = split or _get_validation_split(splits)
    dataset = read_split(splits, split or _get_training_split(splits))
    return (dataset if split else dataset.validate(pixels=False).hold_out()[1]).validate(
        pixels=pixels
    )
