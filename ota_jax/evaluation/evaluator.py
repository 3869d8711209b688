"""Run a model over a dataset on all hosts, and compute its metrics."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from ota_jax.data.dataset import Dataset, report_issues
from ota_jax.data.identity import summarize_names
from ota_jax.evaluation.average_precision import BoxMetrics
from ota_jax.evaluation.leakage import select_images
from ota_jax.evaluation.panoptic_quality import PanopticMetrics, count_panoptic_matches
from ota_jax.geometry.detections import Detections
from ota_jax.inference.model import Model, validate_limit
from ota_jax.runtime.console import log_message

METRIC_PREFIXES = "AP", "AR", "PQ", "SQ", "RQ"
"""Every metric name starts with one of these."""


class Evaluation(NamedTuple):
    """A model's metrics on a dataset."""

    boxes: BoxMetrics
    panoptic: PanopticMetrics | None = None

    def summary(self) -> dict[str, float | None]:
        """Return the summary metrics, as fractions from 0 to 1."""
        return self.boxes.summary() | (self.panoptic.summary() if self.panoptic else {})


def evaluate(
    model: Model,
    dataset: Dataset,
    *,
    limit: int = 100,
    include_training_images: bool = False,
    advance: Callable[[], object] = lambda: None,
) -> Evaluation:
    """Evaluate a model. Each host processes a shard of the images, and all return the same result.

    Args:
        model: The model. Its classes are matched with the dataset's by name.
        dataset: The images to evaluate.
        limit: The maximum number of detections per image.
        include_training_images: Whether to evaluate the images that the model trained on. They are
            also evaluated if there are no others. In both cases, their count is logged.
        advance: A progress callback, called after each image.
    """
    validate_limit(limit)
    label_map = dataset.map_labels(model.classes)
    selected_dataset, leakage_message = select_images(model, dataset, include_training_images)
    if jax.process_index() == 0:
        report_issues(dataset.issues)
        unknown_names = [
            category.name
            for category, label in zip(model.classes, label_map, strict=True)
            if label == len(dataset.classes) and category.key != "n/a"
        ]
        if unknown_names:
            log_message(
                "Warning: detections of classes that the data lacks are left out: "
                f"{summarize_names(unknown_names)}."
            )
        if leakage_message:
            log_message(leakage_message)
    return compute_metrics(model, selected_dataset, limit, advance)


def compute_metrics(
    model: Model, dataset: Dataset, limit: int = 100, advance: Callable[[], object] = lambda: None
) -> Evaluation:
    """Evaluate a model on every image of a dataset, without logging.

    Args:
        model: The model. Its classes are matched with the dataset's by name.
        dataset: The images to evaluate.
        limit: The maximum number of detections per image.
        advance: A progress callback, called after each image.
    """
    label_map = dataset.map_labels(model.classes)
    class_count = len(dataset.classes)
    local_records = dataset.records[jax.process_index() :: jax.process_count()]
    shard_size = math.ceil(len(dataset) / jax.process_count())
    # Each row is a box, a score and a label. Padding rows have score 0.
    local_table = np.zeros((shard_size, limit, 6), np.float32)
    local_counts = np.zeros((4, class_count))
    for index, detections in model.stream(local_records, limit=limit):
        record = local_records[index]
        labels = label_map[detections.labels]
        rows = np.column_stack([detections.boxes, detections.scores, labels])
        local_table[index, : len(rows)] = rows
        if detections.segments is not None and record.image_info.segments:
            local_counts += count_panoptic_matches(
                gt_segments=record.image_info.segments(),
                gt_labels=record.labels,
                gt_crowd=record.crowd,
                predicted_segments=np.asarray(detections.segments),
                predicted_labels=labels,
                class_count=class_count,
            )
        advance()

    counts = multihost_utils.process_allgather(local_counts).sum(axis=0)
    table = multihost_utils.process_allgather(local_table).swapaxes(0, 1).reshape(-1, limit, 6)
    all_detections = []
    for padded_rows in table[: len(dataset)]:
        valid_rows = padded_rows[padded_rows[:, 4] > 0]
        all_detections.append(
            Detections(
                boxes=valid_rows[:, :4],
                scores=valid_rows[:, 4],
                labels=valid_rows[:, 5].astype(int),
            )
        )
    return Evaluation(
        boxes=BoxMetrics(dataset, all_detections, limit),
        panoptic=PanopticMetrics(dataset.classes, counts) if counts.any() else None,
    )
