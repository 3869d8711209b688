"""The report of `eval` and `score`: metrics and error analysis."""

from collections.abc import Sequence
from typing import Any

from etils import epath

from ota_jax.evaluation.average_precision import BoxMetrics
from ota_jax.evaluation.error_analysis import ErrorAnalysis, analyze_errors
from ota_jax.evaluation.evaluator import Evaluation
from ota_jax.plots import charts, overlay
from ota_jax.reports.pages import Image, Table, write_page
from ota_jax.runtime.storage import write_json

WORST_IMAGE_COUNT = 6
MAX_CONFUSION_ROWS = 8


def write_evaluation_report(
    evaluation: Evaluation, title: str, directory: epath.Path, extra: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Print the metrics and the error analysis, and write `report.html` and `result.json`.

    Args:
        evaluation: The box metrics, and optionally the panoptic metrics.
        title: The report title.
        directory: The output directory.
        extra: Additional entries for `result.json`.

    Returns:
        The contents of `result.json`.
    """
    box_metrics = evaluation.boxes
    dataset = box_metrics.dataset
    class_names = [category.name for category in dataset.classes]
    summary = evaluation.summary()
    by_class = box_metrics.get_class_metrics()
    analysis = analyze_errors(box_metrics)
    operating_point = {
        "threshold": analysis.threshold,
        "precision": analysis.precision,
        "recall": analysis.recall,
    }
    worst_images = [
        (
            dataset.records[i].image_info.name,
            int(analysis.false_positives[i]),
            int(analysis.false_negatives[i]),
        )
        for i in analysis.get_worst_image_indices(WORST_IMAGE_COUNT)
    ]

    metric_groups = {
        "COCO metrics": list(box_metrics.summary()),
        "Panoptic quality": [name for name in summary if "Q" in name],
    }
    tables = [
        Table(heading, names, [[summary[name] for name in names]])
        for heading, names in metric_groups.items()
        if names
    ]
    class_rows = [(name, *metrics.values()) for name, metrics in by_class.items()]
    confusion_rows = _list_confusions(analysis, class_names)
    tables += [
        Table(
            "At the score threshold with the best F1, IoU 0.5",
            list(operating_point),
            [list(operating_point.values())],
        ),
        Table("By class", ["class", "AP", "AP50"], class_rows),
        Table("Most frequent errors", ["ground truth", "predicted", "count"], confusion_rows),
        Table("Worst images", ["image", "false positives", "false negatives"], worst_images),
    ]
    for table in tables:
        table.print()

    precision_recall = charts.plot_precision_recall(box_metrics.get_precision_curves())
    confusion_matrix = charts.plot_confusion_matrix(analysis.confusion, class_names)
    galleries = {
        "Charts": [
            Image.from_figure(precision_recall, "Precision-recall curves"),
            Image.from_figure(confusion_matrix, "Confusion matrix at the best F1 threshold"),
        ],
        "Worst images": _draw_worst_images(box_metrics, analysis, class_names),
    }
    write_page(directory / "report.html", title, tables, galleries)

    result = {
        **summary,
        **dataset.get_counts(),
        **operating_point,
        "by_class": by_class,
        "worst_images": worst_images,
        **(extra or {}),
    }
    write_json(directory / "result.json", result)
    return result


def _list_confusions(
    analysis: ErrorAnalysis, class_names: Sequence[str]
) -> list[tuple[str, str, int]]:
    """Return the largest off-diagonal entries as (ground truth, predicted, count)."""
    names = [*class_names, "(none)"]
    rows = [
        (names[gt_label], names[predicted_label], count)
        for (gt_label, predicted_label), count in sorted(analysis.confusion.items())
        if gt_label != predicted_label
    ]
    return sorted(rows, key=lambda row: -row[2])[:MAX_CONFUSION_ROWS]


def _draw_worst_images(
    box_metrics: BoxMetrics, analysis: ErrorAnalysis, class_names: Sequence[str]
) -> list[Image]:
    """Draw the ground truth and the detections of the images with the most errors."""
    names = [*class_names, "(other)"]
    images = []
    for index in analysis.get_worst_image_indices(WORST_IMAGE_COUNT):
        image_info = box_metrics.dataset.records[index].image_info
        if image_info.source is None:
            continue
        example = box_metrics.dataset[index]
        detections = box_metrics.detections[index]
        ground_truth = overlay.draw_example(example, names)
        predicted = overlay.draw_detections(example.image, detections, names, analysis.threshold)
        caption = (
            f"detections: {analysis.false_positives[index]} false positives, "
            f"{analysis.false_negatives[index]} false negatives"
        )
        images.append(Image.from_pixels(ground_truth, f"{image_info.name}: ground truth"))
        images.append(Image.from_pixels(predicted, caption))
    return images
