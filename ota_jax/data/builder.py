"""Check a reader's objects, and group them into the records of a `Dataset`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ota_jax.data.dataset import AnnotationIssue, Category, Dataset, ImageInfo, Record


class ObjectColumns(NamedTuple):
    """All objects of a split, with one row each."""

    image_indices: ArrayLike
    boxes: ArrayLike
    labels: ArrayLike
    crowd: ArrayLike
    areas: ArrayLike = np.nan
    """NaN stands for the area of the box."""


def build_dataset(
    name: str,
    classes: Sequence[Category],
    image_infos: Sequence[ImageInfo],
    columns: ObjectColumns,
    locate_object: Callable[[Any], str],
    issues: Sequence[AnnotationIssue] = (),
) -> Dataset:
    """Return a split without its invalid objects, each of which becomes a fatal issue.

    Args:
        name: The name of the split in messages.
        classes: The categories that the labels index.
        image_infos: The images that `columns.image_indices` index.
        columns: The objects, in any order.
        locate_object: Returns the file and record of the object in a row.
        issues: The issues that the reader has found.
    """
    image_indices = np.asarray(columns.image_indices, int)
    boxes = np.asarray(columns.boxes, float).reshape(-1, 4)
    labels = np.asarray(columns.labels, np.int32)
    crowd = np.asarray(columns.crowd, bool)
    extents = np.array([info.size[::-1] for info in image_infos], float).reshape(-1, 2)[
        image_indices
    ]
    extents[extents == 0] = np.inf  # The size of a missing image is unknown.
    with np.errstate(invalid="ignore", over="ignore"):
        sides = boxes[:, 2:] - boxes[:, :2]
        areas = np.asarray(columns.areas, float)
        areas = np.where(np.isnan(areas), sides.prod(axis=1), areas)
        is_far_outside = (boxes[:, 2:] - extents > sides / 4).any(axis=1)
    errors = {
        "the box is not made of numbers": ~np.isfinite(boxes).all(axis=1),
        "the box ends before it starts. Is it in another format?": (sides < 0).any(axis=1),
        f"its class is not one of the {len(classes)}": (labels < 0) | (labels >= len(classes)),
    }
    warnings = {
        "the box has no area, so training leaves it out": (sides == 0).any(axis=1),
        "the box lies outside the image": (boxes[:, :2] >= extents).any(axis=1),
        "the box crosses the image's edge": (boxes[:, 2:] > extents * 1.02 + 2).any(axis=1),
    }
    issues = list(issues)
    is_reported = np.zeros(len(boxes), bool)
    for message, mask in (errors | warnings).items():
        for row in np.flatnonzero(mask & ~is_reported):
            issues.append(AnnotationIssue(locate_object(row), message, fatal=message in errors))
        is_reported |= mask
    # A few boxes cross an edge in any data set. If a third reach far beyond it, they are misread.
    if is_far_outside.sum() > max(len(boxes) / 3, 4):
        message = f"this box and {is_far_outside.sum() - 1} more reach far beyond their images"
        location = locate_object(is_far_outside.argmax())
        issues.append(AnnotationIssue(location, f"{message}. Are they in another format?"))
    if image_infos and crowd.all():
        cause = f"all {len(crowd):,} objects are marked as crowd or difficult, and are ignored"
        message = f"{cause if len(crowd) else 'it has no objects'}, so nothing is learned or scored"
        issues.insert(0, AnnotationIssue(name, message, fatal=False))
    rows = np.flatnonzero(~np.any(list(errors.values()), axis=0))
    rows = rows[np.argsort(image_indices[rows], kind="stable")]
    offsets = np.searchsorted(image_indices[rows], np.arange(len(image_infos) + 1)).tolist()
    boxes, labels, crowd, areas = (column[rows] for column in (boxes, labels, crowd, areas))
    records = [
        Record(info, boxes[start:stop], labels[start:stop], crowd[start:stop], areas[start:stop])
        for info, start, stop in zip(image_infos, offsets, offsets[1:], strict=False)
    ]
    return Dataset(name, tuple(classes), records, tuple(issues))


class DatasetBuilder:
    """Collects a split from a format that lists the objects image by image."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.issues: list[AnnotationIssue] = []
        self._image_infos: list[ImageInfo] = []
        self._locations: list[str] = []
        self._rows: list[tuple[int, Any, int, bool]] = []

    def add_image(self, info: ImageInfo) -> None:
        """Start the next image."""
        self._image_infos.append(info)

    def add_object(self, location: str, box: Any, label: int, crowd: bool = False) -> None:
        """Add an object to the last image."""
        self._locations.append(location)
        self._rows.append((len(self._image_infos) - 1, box, label, crowd))

    def add_error(self, location: str, error: object) -> None:
        """Add a fatal issue."""
        self.issues.append(AnnotationIssue(location, str(error).rstrip(".")))

    def build(self, classes: Sequence[Category]) -> Dataset:
        """Return the split."""
        columns = ObjectColumns(*(zip(*self._rows, strict=True) if self._rows else [()] * 4))
        return build_dataset(
            self.name, classes, self._image_infos, columns, self._locations.__getitem__, self.issues
        )
