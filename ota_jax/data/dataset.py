"""A data set: its classes, and each image's annotations. Pixels are read on demand."""

import hashlib
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np
from etils import epath

from ota_jax.data import images
from ota_jax.data.example import Example, scale_boxes
from ota_jax.data.identity import normalize_path, remove_extension
from ota_jax.errors import InputError, require
from ota_jax.geometry.resizing import Size
from ota_jax.runtime.console import log_message

MAX_REPORTED_ISSUES = 20


class Category(NamedTuple):
    """A class, as its data set declares it."""

    name: str
    id: int | str
    thing: bool = True
    """False for panoptic stuff."""

    @property
    def key(self) -> str:
        """The key that classes are matched by: the name, in any letter case."""
        return self.name.strip().casefold()


class ImageInfo(NamedTuple):
    """An image, before it is read."""

    id: int | str
    name: str
    """Its identity: the path from the data set's root."""
    size: Size
    source: str | Callable[[], np.ndarray | bytes] | None
    """A path or URL, a function that returns the image, or None if the file was not found."""
    segments: Callable[[], np.ndarray] | None = None
    declared_name: str = ""
    """The `file_name` of a COCO file, which may be relative to another directory."""
    checksum: int = 0
    """Identifies the content of an image that is not a file."""


class Record(NamedTuple):
    """An image and its objects, exactly as annotated."""

    image_info: ImageInfo
    boxes: np.ndarray
    """`xyxy` in pixels, as float64 so that scores match other tools'."""
    labels: np.ndarray
    crowd: np.ndarray
    areas: np.ndarray

    def load(self, at_least: Size | None = None) -> Example:
        """Read the pixels. Given `at_least`, they may be downscaled, with boxes to match."""
        info = self.image_info
        if info.source is None:
            raise InputError(f"The image {info.name} was not found.")
        image = info.source() if callable(info.source) else info.source
        if not isinstance(image, np.ndarray):
            min_size = None if info.segments else at_least
            image = images.read_image(image, info.size, min_size, info.name)
        boxes = scale_boxes(self.boxes, info.size, (image.shape[0], image.shape[1]))
        segments = info.segments() if info.segments else None
        return Example(image, boxes, self.labels, self.crowd, segments)


class AnnotationIssue(NamedTuple):
    """Something in a data set that is invalid, or that was left out or reinterpreted."""

    location: str
    """The file and the record."""
    message: str
    fatal: bool = True
    """Whether it stops training and scoring."""

    def __str__(self) -> str:
        return f"{self.location}: {self.message}"


def report_issues(issues: Iterable[AnnotationIssue]) -> None:
    """Print a warning for each distinct message."""
    groups = defaultdict(list)
    for issue in dict.fromkeys(issues):
        groups[issue.message].append(issue)
    for first, *others in list(groups.values())[:MAX_REPORTED_ISSUES]:
        log_message(f"Warning: {first}{f' ({len(others):,} more like it)' if others else ''}.")
    if len(groups) > MAX_REPORTED_ISSUES:
        log_message("Warning: `ota-jax inspect` lists further issues.")


@dataclass(frozen=True, repr=False)
class Dataset:
    """One split of a data set. `dataset[i]` has `image`, `boxes` and `labels`."""

    name: str
    classes: tuple[Category, ...]
    records: Sequence[Record]
    issues: tuple[AnnotationIssue, ...] = ()
    parent: "Dataset | None" = field(default=None, compare=False)
    """The data set that `hold_out` divided, if this is one of its parts."""

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Example:
        return self.records[index].load()

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {name}" for name, count in self.get_counts().items())
        return f"Dataset({self.name}: {counts})"

    @property
    def image_paths(self) -> list[epath.Path | None]:
        """The file of each image, or None where it is missing or is not a file."""
        sources = (record.image_info.source for record in self.records)
        return [epath.Path(source) if isinstance(source, str) else None for source in sources]

    @property
    def max_objects(self) -> int:
        """The largest number of objects in an image."""
        return max((len(record.labels) for record in self.records), default=0)

    def get_counts(self) -> dict[str, int]:
        """Return the numbers of images, objects and classes."""
        objects = sum(len(record.labels) for record in self.records)
        return {"images": len(self), "objects": objects, "classes": len(self.classes)}

    def compute_fingerprint(self) -> str:
        """Return a summary that changes with the annotations, but not when the files move."""
        digest = hashlib.sha256()
        for record in self.records:
            digest.update(repr((record.image_info.id, record.image_info.size)).encode())
            for array in record.boxes.astype(np.float32), record.labels, record.crowd:
                digest.update(array.tobytes())
        return (
            f"{len(self)} images, {self.get_counts()['objects']} objects, {digest.hexdigest()[:12]}"
        )

    def validate(self, *, pixels: bool = True) -> Self:
        """Return the data set, or raise its first fatal issue. Images are required if `pixels`."""
        errors = [issue for issue in self.issues if issue.fatal]
        for record in self.records if pixels else ():
            if record.image_info.source is None:
                name = record.image_info.name
                causes = [issue.message for issue in self.issues if issue.location == name]
                message = "; ".join([f"the image {name} was not found", *causes[:1]])
                errors.append(AnnotationIssue(self.name, message))
        if errors:
            period = "" if errors[0].message.endswith("?") else "."
            others = f" `ota-jax inspect` lists {len(errors) - 1} more." if errors[1:] else ""
            raise InputError(f"{errors[0]}{period}{others}")
        require(self.records, f"{self.name} has no images.")
        return self

    def select(self, mask: Iterable[bool]) -> Self:
        """Return the data set with only the images where `mask` is true."""
        return replace(self, records=list(compress(self.records, mask)), parent=None)

    def with_classes(self, classes: Sequence[Category]) -> Self:
        """Number the classes as in `classes`, matching by name. Others follow at the end."""
        known_keys = {category.key for category in classes}
        merged = (*classes, *(other for other in self.classes if other.key not in known_keys))
        label_by_key = {category.key: label for label, category in enumerate(merged)}
        table = np.array([label_by_key[category.key] for category in self.classes], np.int32)
        if (table == np.arange(len(table))).all():
            return replace(self, classes=merged)
        records = [record._replace(labels=table[record.labels]) for record in self.records]
        return replace(self, classes=merged, records=records)

    def map_labels(self, classes: Sequence[Category]) -> np.ndarray:
        """Return this data set's label for each of a model's classes, or `len(self.classes)`.

        Classes are matched by name. An unnamed one is matched by its index if the lists are equally
        long, and otherwise by its id.
        """
        absent = len(self.classes)
        by_name = {category.key: label for label, category in enumerate(self.classes)}
        by_id = {category.id: label for label, category in enumerate(self.classes)}

        def find_label(index: int, category: Category) -> int:
            if category.key in by_name or not re.fullmatch(r"label_\d+|n/a", category.key):
                return by_name.get(category.key, absent)
            return index if len(classes) == absent else by_id.get(category.id, absent)

        labels = np.array([find_label(index, category) for index, category in enumerate(classes)])
        model_names = ", ".join(category.name for category in classes[:3])
        data_names = ", ".join(category.name for category in self.classes[:3])
        require(
            (labels < absent).any(),
            f"No class of the model ({model_names}, ...) is in {self.name} ({data_names}, ...).",
        )
        return labels

    def hold_out(self, share: float = 0.2) -> tuple[Self, Self]:
        """Return a training set, and a validation set with about the fraction `share` of the images.

        A hash of its path decides each image's side, so other images and labels do not affect it.
        Only if a side would be empty does it take the image that is closest to the threshold.
        """
        require(len(self) > 1, f"{self.name} needs two images, to hold one out for validation.")
        require(0 < share < 1, f"share must be between 0 and 1, got {share}.")
        hashes = np.array([_hash_identity(record.image_info) for record in self.records])
        is_held_out = hashes < share
        order = np.argsort(hashes, kind="stable")
        is_held_out[order[0]] = True
        is_held_out[order[-1]] = False
        return self.partition(is_held_out)

    def partition(self, is_held_out: np.ndarray) -> tuple[Self, Self]:
        """Return the training and the validation part."""
        return (
            replace(self.select(~is_held_out), parent=self),
            replace(self.select(is_held_out), parent=self, name=f"{self.name} (held out)"),
        )

    @classmethod
    def from_source(cls, source: Any, classes: Sequence[str], name: str = "source") -> "Dataset":
        """Wrap anything indexable whose items are `(image, boxes, labels)`, boxes being `xyxy`.

        Each item is read once now, for its size and its objects, and again whenever it is needed.
        """
        from ota_jax.data.builder import DatasetBuilder

        builder = DatasetBuilder(name)
        for index in range(len(source)):
            image, boxes, labels = source[index][:3]
            pixels = images.convert_to_rgb(image)

            def read_pixels(index: int = index) -> np.ndarray:
                return images.convert_to_rgb(source[index][0])

            size = pixels.shape[0], pixels.shape[1]
            checksum = zlib.crc32(pixels.data)
            builder.add_image(ImageInfo(index, str(index), size, read_pixels, checksum=checksum))
            corners = np.asarray(boxes, float)
            require(
                corners.shape == (len(labels), 4) or not (corners.size or len(labels)),
                f"{name}, item {index}: {len(labels)} labels need boxes of shape "
                f"({len(labels)}, 4), got {corners.shape}.",
            )
            for number, label in enumerate(labels):
                location = f"{name}, item {index}, object {number}"
                builder.add_object(location, corners[number], int(label))
        categories = [Category(class_name, label) for label, class_name in enumerate(classes)]
        return builder.build(categories).validate()


def _hash_identity(info: ImageInfo) -> float:
    """Return a value in [0, 1) that is the same with or without the image files."""
    key = remove_extension(normalize_path(info.declared_name or info.name))
    return int.from_bytes(hashlib.sha256(key.encode(errors="replace")).digest()[:6]) / 2**48
