"""Panoptic quality (Kirillov et al., 2019), with the matching rules of COCO's panopticapi."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ota_jax.data.dataset import Category


def count_panoptic_matches(
    gt_segments: np.ndarray,
    gt_labels: np.ndarray,
    gt_crowd: np.ndarray,
    predicted_segments: np.ndarray,
    predicted_labels: np.ndarray,
    class_count: int,
) -> np.ndarray:
    """Match the predicted segments of one image with its ground truth.

    Args:
        gt_segments: Each pixel's index in `gt_labels`, or -1 for void.
        gt_labels: The class of each ground-truth segment.
        gt_crowd: Whether each ground-truth segment is a crowd region.
        predicted_segments: Each pixel's index in `predicted_labels`, or -1 for void.
        predicted_labels: The class of each predicted segment.
        class_count: The number of classes. Predictions with a higher label are ignored.

    Returns:
        `[4, class_count]`: the IoU sum, true positives, false positives and false negatives.
    """
    row_count = len(gt_labels) + 1
    column_count = len(predicted_labels) + 1
    pair_indices = (gt_segments.astype(np.int64) + 1) * column_count + predicted_segments + 1
    overlap = np.bincount(pair_indices.ravel(), minlength=row_count * column_count)
    overlap = overlap.reshape(row_count, column_count)
    gt_area = overlap[1:].sum(axis=1)
    predicted_area = overlap[:, 1:].sum(axis=0)
    void_overlap = overlap[0, 1:]
    intersection = overlap[1:, 1:]
    union = gt_area[:, None] + predicted_area - intersection - void_overlap
    iou = intersection / np.maximum(union, 1)

    is_same_class = gt_labels[:, None] == predicted_labels
    is_match = is_same_class & ~gt_crowd[:, None] & (iou > 0.5)
    crowd_overlap = (intersection * (is_same_class & gt_crowd[:, None])).sum(axis=0)
    is_ignored = void_overlap + crowd_overlap > predicted_area / 2
    is_true_positive = is_match.any(axis=1)
    is_false_positive = (predicted_area > 0) & ~is_match.any(axis=0) & ~is_ignored
    is_false_negative = (gt_area > 0) & ~is_true_positive & ~gt_crowd

    def sum_per_class(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(labels, values, class_count)[:class_count]

    return np.stack(
        [
            sum_per_class(gt_labels, (iou * is_match).sum(axis=1)),
            sum_per_class(gt_labels, is_true_positive),
            sum_per_class(predicted_labels, is_false_positive),
            sum_per_class(gt_labels, is_false_negative),
        ]
    )


@dataclass(frozen=True)
class PanopticMetrics:
    """Panoptic, segmentation and recognition quality for a dataset.

    Args:
        classes: The dataset's classes.
        totals: The sum of `count_panoptic_matches` over all images.
    """

    classes: Sequence[Category]
    totals: np.ndarray

    def summary(self) -> dict[str, float | None]:
        """Return PQ, SQ and RQ, averaged over the classes that occur: all, things and stuff."""
        iou_sum, true_positives, false_positives, false_negatives = self.totals
        denominator = true_positives + (false_positives + false_negatives) / 2
        segmentation_quality = iou_sum / np.maximum(true_positives, 1)
        recognition_quality = true_positives / np.maximum(denominator, 0.5)
        class_metrics = {
            "PQ": segmentation_quality * recognition_quality,
            "SQ": segmentation_quality,
            "RQ": recognition_quality,
        }
        is_present = denominator > 0
        is_thing = np.array([category.thing for category in self.classes])
        masks = {"": is_present, "_things": is_present & is_thing, "_stuff": is_present & ~is_thing}
        return {
            name + suffix: float(values[mask].mean()) if mask.any() else None
            for name, values in class_metrics.items()
            for suffix, mask in masks.items()
        }
