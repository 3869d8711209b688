"""The report of `inspect`: dataset statistics and annotation issues."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from etils import epath

from ota_jax.data.dataset import AnnotationIssue, Category, Dataset, Record
from ota_jax.data.images import MIN_GRAY_LEVELS, describe_narrow_range
from ota_jax.data.opencv_threads import disable_opencv_threads
from ota_jax.errors import InputError
from ota_jax.geometry.resizing import Resize
from ota_jax.plots import charts, overlay
from ota_jax.reports.pages import Image, Table, write_page
from ota_jax.runtime.console import create_progress_bar
from ota_jax.runtime.storage import write_json

SAMPLE_COUNT = 6
MIN_STRIDE = 8
MAX_TABLE_ROWS = 500


def _check_images(dataset_name: str, records: Sequence[Record]) -> dict[int, AnnotationIssue]:
    """Decode every image, and return the issues by record index."""

    def check_image(record: Record) -> AnnotationIssue | None:
        source = record.image_info.source
        try:
            image = record.load(at_least=(1, 1)).image
        except (InputError, OSError) as error:
            return AnnotationIssue(dataset_name, str(error).rstrip("."))
        is_flat = isinstance(source, str) and np.ptp(image[..., 1]) < MIN_GRAY_LEVELS
        message = describe_narrow_range(source) if is_flat else None
        return AnnotationIssue(str(source), message, fatal=False) if message else None

    with (
        disable_opencv_threads(),
        ThreadPoolExecutor() as pool,
        create_progress_bar() as progress_bar,
    ):
        issues = progress_bar.track(
            pool.map(check_image, records), len(records), description="reading images"
        )
        return {index: issue for index, issue in enumerate(issues) if issue}


def _find_unreachable_objects(
    records: Sequence[Record], resize: Resize
) -> Iterator[tuple[str, int, str]]:
    """Yield (image name, 1-based index, size) of resized boxes that contain no anchor point."""
    for record in records:
        image_size = record.image_info.size
        if min(image_size) <= 0:
            continue
        scale = resize.get_scaled_size(image_size)[0] / image_size[0]
        grid_boxes = record.boxes * (scale / MIN_STRIDE) - 0.5
        has_no_anchor = (np.floor(grid_boxes[:, :2]) + 1 >= grid_boxes[:, 2:]).any(axis=1)
        for index in np.flatnonzero(has_no_anchor & ~record.crowd).tolist():
            width, height = (grid_boxes[index, 2:] - grid_boxes[index, :2]) * MIN_STRIDE
            yield record.image_info.name, index + 1, f"{width:.1f} x {height:.1f}"


def _merge_splits(name: str, splits: Mapping[str, Dataset]) -> Dataset:
    """Return the union of the splits. An image that several splits list appears once."""
    classes: tuple[Category, ...] = ()
    records: dict[object, Record] = {}
    for split_name, split in splits.items():
        split = split.with_classes(classes)
        classes = split.classes
        for record in split.records:
            image_info = record.image_info
            if isinstance(image_info.source, str):
                records.setdefault(image_info.source, record)
            else:
                records.setdefault((split_name, image_info.id, image_info.name), record)
    return Dataset(name, classes, list(records.values()))


def _draw_samples(
    records: Sequence[Record], image_issues: Mapping[int, AnnotationIssue], class_names: list[str]
) -> list[Image]:
    """Draw the ground truth of `SAMPLE_COUNT` evenly spaced readable images."""
    readable_records = [
        record
        for index, record in enumerate(records)
        if index not in image_issues or not image_issues[index].fatal
    ]
    stride = max(len(readable_records) // SAMPLE_COUNT, 1)
    return [
        Image.from_pixels(overlay.draw_example(record.load(), class_names), record.image_info.name)
        for record in readable_records[::stride][:SAMPLE_COUNT]
    ]


def write_inspection_report(
    splits: Mapping[str, Dataset], title: str, directory: epath.Path, image_size: int
) -> dict[str, Any]:
    """Print dataset statistics and issues, and write `report.html` and `result.json`.

    Args:
        splits: The datasets, by split name.
        title: The report title.
        directory: The output directory.
        image_size: The training image size in pixels, at which anchor coverage is checked.

    Returns:
        The contents of `result.json`.
    """
    dataset = _merge_splits(title, splits)
    records = dataset.records
    class_names = [category.name for category in dataset.classes]

    image_issues = _check_images(title, records)
    annotation_issues = dict.fromkeys(issue for split in splits.values() for issue in split.issues)
    issues = sorted([*annotation_issues, *image_issues.values()], key=lambda issue: not issue.fatal)

    class_counts = Counter(dict.fromkeys(class_names, 0))
    class_counts.update(
        class_names[label] for record in records for label in record.labels.tolist()
    )
    sizes_by_image = [record.boxes[:, 2:] - record.boxes[:, :2] for record in records]
    box_sizes = np.concatenate([np.zeros((0, 2)), *sizes_by_image])
    area_ranges = np.digitize(box_sizes.prod(axis=1), [32**2, 96**2])
    area_counts = np.bincount(area_ranges, minlength=3).tolist()
    unreachable = list(_find_unreachable_objects(records, Resize(image_size, image_size)))
    max_objects = dataset.max_objects
    capacities = {
        "queries": max_objects,
        "slots": max_objects,
        "slots_with_mosaic_and_mixup": 5 * max_objects,
    }
    total_counts = dataset.get_counts()
    counts_by_split = {name: split.get_counts() for name, split in splits.items()}
    split_rows = [
        (name, *counts.values())
        for name, counts in (counts_by_split | {"total": total_counts}).items()
    ]

    tables = [
        Table("Splits", ["split", "images", "objects", "classes"], split_rows),
        Table("Classes", ["class", "objects"], class_counts.most_common()),
        Table("Box areas", ["under 32² px", "up to 96² px", "larger"], [area_counts]),
        Table(
            "Capacity required by the most crowded image",
            [name.replace("_", " ") for name in capacities],
            [list(capacities.values())],
        ),
        Table(
            f"Objects that contain no anchor point at image size {image_size}: {len(unreachable):,}",
            ["image", "object", "resized box, px"],
            unreachable[:MAX_TABLE_ROWS],
        ),
        Table(
            f"Issues: {len(issues):,}", ["location", "message", "fatal"], issues[:MAX_TABLE_ROWS]
        ),
    ]
    for table in tables:
        table.print(max_rows=12)

    samples = _draw_samples(records, image_issues, class_names)
    objects_per_image = np.array([len(record.labels) for record in records], int)
    figure = charts.plot_dataset_summary(class_counts, box_sizes, objects_per_image)
    galleries = {"Overview": [Image.from_figure(figure, "")], "Samples": samples}
    write_page(directory / "report.html", title, tables, galleries)

    result = {
        **total_counts,
        **capacities,
        "splits": counts_by_split,
        "by_class": class_counts,
        "unreachable": unreachable,
        "faults": [
            {"where": issue.location, "what": issue.message, "fatal": issue.fatal}
            for issue in issues
        ],
    }
    write_json(directory / "result.json", result)
    return result
