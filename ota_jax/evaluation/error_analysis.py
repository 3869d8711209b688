"""False positives, false negatives and class confusion at the F1-optimal score threshold."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from ota_jax.evaluation.average_precision import (
    CLASS_COLUMN,
    CROWD_COLUMN,
    IMAGE_COLUMN,
    SCORE_COLUMN,
    BoxMetrics,
    match_detections,
)


class ErrorAnalysis(NamedTuple):
    """Statistics at IoU 0.5 of the detections whose score is at least `threshold`."""

    threshold: float
    """The score threshold that maximizes the micro-averaged F1."""
    precision: float
    recall: float
    confusion: Counter[tuple[int, int]]
    """The count of each (ground-truth label, predicted label) pair. -1 marks the unmatched side."""
    false_positives: np.ndarray
    """The number of false positives in each image."""
    false_negatives: np.ndarray
    """The number of false negatives in each image."""

    def get_worst_image_indices(self, count: int) -> list[int]:
        """Return the indices of the images with the most errors, omitting those with none.

        Args:
            count: The maximum number of images.
        """
        error_counts = self.false_positives + self.false_negatives
        order = np.argsort(-error_counts, kind="stable")
        return [index for index in order[:count].tolist() if error_counts[index]]


def analyze_errors(metrics: BoxMetrics) -> ErrorAnalysis:
    """Find the F1-optimal score threshold, and count the errors at that threshold.

    Args:
        metrics: The detections and their ground truth.
    """
    detections = metrics.detection_table
    # Detections that match a crowd region or exceed the limit have no status, and are ignored.
    match_status = _compute_diagnostics(metrics, detections, match_classes=True)["dt_status"]
    evaluated = detections[np.fromiter(match_status, int, len(match_status)) - 1]
    is_true_positive = np.array([status == "tp" for status in match_status.values()], bool)

    def count_per_image(table: np.ndarray) -> np.ndarray:
        ranks = table[:, IMAGE_COLUMN].astype(int)
        return np.bincount(ranks, minlength=len(metrics.image_ranks) + 1)[metrics.image_ranks]

    gt_counts = count_per_image(metrics.gt_table[metrics.gt_table[:, CROWD_COLUMN] == 0])
    scores = evaluated[:, SCORE_COLUMN]
    threshold = _find_best_threshold(scores, is_true_positive, gt_counts.sum())
    true_positives = count_per_image(evaluated[(scores >= threshold) & is_true_positive])
    false_positives = count_per_image(evaluated[(scores >= threshold) & ~is_true_positive])
    predicted_count = true_positives.sum() + false_positives.sum()
    return ErrorAnalysis(
        threshold=threshold,
        precision=float(true_positives.sum() / max(predicted_count, 1)),
        recall=float(true_positives.sum() / max(gt_counts.sum(), 1)),
        confusion=_count_confusion(metrics, detections[detections[:, SCORE_COLUMN] >= threshold]),
        false_positives=false_positives,
        false_negatives=gt_counts - true_positives,
    )


def _find_best_threshold(scores: np.ndarray, is_true_positive: np.ndarray, gt_count: int) -> float:
    if not len(scores):
        return 0.0
    order = np.argsort(-scores, kind="stable")
    sorted_scores = scores[order]
    f1 = 2 * is_true_positive[order].cumsum() / (np.arange(1, len(order) + 1) + gt_count)
    # A threshold cannot separate equal scores, so only the last of each tie is a candidate.
    is_candidate = np.diff(sorted_scores, append=-np.inf) < 0
    return float(sorted_scores[np.where(is_candidate, f1, 0).argmax()])


def _compute_diagnostics(
    metrics: BoxMetrics, detection_table: np.ndarray, match_classes: bool
) -> dict[str, Any]:
    evaluation = match_detections(
        metrics.gt_table,
        detection_table,
        range(1, len(metrics.dataset.classes) + 1),
        use_cats=match_classes,
        max_dets=[metrics.limit],
        iou_thrs=[0.5],
        area_rng=[[0, 1e10]],
        area_rng_lbl=["all"],
    )
    return evaluation.image_diagnostics()


def _count_confusion(metrics: BoxMetrics, detection_table: np.ndarray) -> Counter[tuple[int, int]]:
    """Count class-agnostic matches sparsely: a matrix would be quadratic in the class count."""

    def get_labels_by_id(table: np.ndarray) -> list[int]:
        """Annotation ids start at 1, so id 0 maps to the unmatched label."""
        return [-1, *(table[:, CLASS_COLUMN].astype(int) - 1).tolist()]

    diagnostics = _compute_diagnostics(metrics, detection_table, match_classes=False)
    gt_labels = get_labels_by_id(metrics.gt_table)
    predicted_labels = get_labels_by_id(detection_table)
    confusion = Counter(
        (gt_labels[diagnostics["dt_match"].get(detection_id, 0)], predicted_labels[detection_id])
        for detection_id in diagnostics["dt_status"]
    )
    for gt_id, status in diagnostics["gt_status"].items():
        if status == "fn":
            confusion[gt_labels[gt_id], -1] += 1
    return confusion
