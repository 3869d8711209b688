"""COCO's box metrics (AP and AR), computed by hotcoco."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import hotcoco
import numpy as np
from jax import Array
from jaxtyping import Float

from ota_jax.data.dataset import Dataset
from ota_jax.errors import require
from ota_jax.geometry.detections import Detections

CLASS_CHUNK_SIZE = 128
"""hotcoco's result arrays take 0.5 MB per class, so classes are evaluated and reduced in chunks."""

# The columns of the ground-truth and detection tables.
IMAGE_COLUMN = 0
BOX_COLUMNS = slice(1, 5)
SCORE_COLUMN = 5  # Detections only.
AREA_COLUMN = 5  # Ground truth only.
CLASS_COLUMN = 6
CROWD_COLUMN = 7  # Ground truth only.

AREA_RANGE_INDICES = {"s": 1, "m": 2, "l": 3}
"""Small, medium and large objects. Index 0 covers all areas."""


def match_detections(
    gt_table: np.ndarray, detection_table: np.ndarray, category_ids: range, **parameters: Any
) -> hotcoco.COCOeval:
    """Run COCO's matching. The annotation ids in the result are one-based row numbers.

    Args:
        gt_table: Rows of `BoxMetrics.gt_table`.
        detection_table: Rows of `BoxMetrics.detection_table`.
        category_ids: The one-based classes to evaluate.
        **parameters: Attributes to set on `COCOeval.params`.
    """
    image_ids = np.union1d(gt_table[:, IMAGE_COLUMN], detection_table[:, IMAGE_COLUMN])
    ground_truth = hotcoco.COCO.from_arrays(
        [{"id": image_id, "width": 0, "height": 0} for image_id in image_ids.astype(int).tolist()],
        [{"id": category_id, "name": str(category_id)} for category_id in category_ids],
        gt_table[:, IMAGE_COLUMN].astype(int),
        gt_table[:, CLASS_COLUMN].astype(int),
        gt_table[:, BOX_COLUMNS],
        area=gt_table[:, AREA_COLUMN],
        iscrowd=gt_table[:, CROWD_COLUMN] > 0,
    )
    evaluation = hotcoco.COCOeval(ground_truth, ground_truth.load_res(detection_table), "bbox")
    for name, value in parameters.items():
        setattr(evaluation.params, name, value)
    evaluation.evaluate()
    return evaluation


class _ClassResults(NamedTuple):
    """Per-class results. -1 marks a class without ground truth in that area range."""

    average_precision: Float[np.ndarray, "classes ious areas"]
    recall: Float[np.ndarray, "classes ious areas limits"]
    precision_curves: Float[np.ndarray, "classes 101"]


def _convert_to_xywh(boxes: np.ndarray) -> np.ndarray:
    boxes = np.asarray(boxes, float)
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def _average_valid(values: np.ndarray) -> float | None:
    """Return the mean over the classes that have ground truth, or None if there are none."""
    valid_values = values[values > -1]
    return float(valid_values.mean()) if valid_values.size else None


@dataclass(frozen=True)
class BoxMetrics:
    """COCO's box metrics for a dataset, computed on first access.

    Args:
        dataset: The ground truth.
        detections: One entry per image, with the dataset's labels.
        limit: The maximum number of detections per image and class.
    """

    dataset: Dataset
    detections: Sequence[Detections]
    limit: int = 100

    def __post_init__(self) -> None:
        require(self.limit > 0, f"The detection limit must be above 0, got {self.limit}.")

    @cached_property
    def image_ranks(self) -> np.ndarray:
        """Each image's one-based rank by id. As in COCO, this order breaks ties between scores."""
        ids = [record.image_info.id for record in self.dataset.records]
        order = sorted(range(len(ids)), key=lambda index: (isinstance(ids[index], str), ids[index]))
        return np.argsort(order) + 1

    @cached_property
    def gt_table(self) -> np.ndarray:
        """One row per ground-truth object of a thing class."""
        records = self.dataset.records
        return self._build_table(
            boxes=[record.boxes for record in records],
            scores_or_areas=[record.areas for record in records],
            labels=[record.labels for record in records],
            crowd=[record.crowd for record in records],
        )

    @cached_property
    def detection_table(self) -> np.ndarray:
        """One row per detection of a thing class."""
        return self._build_table(
            boxes=[detections.boxes for detections in self.detections],
            scores_or_areas=[detections.scores for detections in self.detections],
            labels=[detections.labels for detections in self.detections],
        )

    def _build_table(
        self,
        boxes: Sequence[np.ndarray | Array],
        scores_or_areas: Sequence[np.ndarray | Array],
        labels: Sequence[np.ndarray | Array],
        crowd: Sequence[np.ndarray] | None = None,
    ) -> np.ndarray:
        """Concatenate per-image arrays into a table."""
        flat_labels = np.concatenate(labels)
        columns = [
            self.image_ranks.repeat([len(image_boxes) for image_boxes in boxes]),
            _convert_to_xywh(np.concatenate(boxes)),
            np.concatenate(scores_or_areas),
            flat_labels + 1,
        ]
        if crowd is not None:
            columns.append(np.concatenate(crowd))
        # The extra last entry drops the label of classes that the dataset lacks.
        is_thing = np.array([*(category.thing for category in self.dataset.classes), False])
        return np.column_stack(columns)[is_thing[flat_labels]]

    @property
    def _recall_limits(self) -> list[int]:
        return sorted({min(1, self.limit), min(10, self.limit), self.limit})

    @cached_property
    def _class_results(self) -> _ClassResults:
        category_ids = range(1, len(self.dataset.classes) + 1)
        chunks = [
            self._evaluate_classes(category_ids[start : start + CLASS_CHUNK_SIZE])
            for start in range(0, len(category_ids), CLASS_CHUNK_SIZE)
        ]
        return _ClassResults._make(map(np.concatenate, zip(*chunks, strict=True)))

    def _evaluate_classes(self, category_ids: range) -> _ClassResults:
        def select_rows(table: np.ndarray) -> np.ndarray:
            return table[np.isin(table[:, CLASS_COLUMN], category_ids)]

        evaluation = match_detections(
            select_rows(self.gt_table),
            select_rows(self.detection_table),
            category_ids,
            max_dets=self._recall_limits,
        )
        evaluation.accumulate()
        results: Any = evaluation.eval
        precision = np.moveaxis(results["precision"][..., -1], 2, 0)
        return _ClassResults(
            average_precision=precision.mean(axis=2),
            recall=results["recall"].swapaxes(0, 1),
            precision_curves=precision[:, 0, :, 0].copy(),
        )

    def summary(self) -> dict[str, float | None]:
        """Return COCO's twelve metrics. A metric is None if its area range has no ground truth."""
        average_precision = self._class_results.average_precision
        recall = self._class_results.recall
        metrics = {
            "AP": _average_valid(average_precision[..., 0]),
            "AP50": _average_valid(average_precision[:, 0, 0]),
            "AP75": _average_valid(average_precision[:, 5, 0]),
        }
        for suffix, area_index in AREA_RANGE_INDICES.items():
            metrics[f"AP{suffix}"] = _average_valid(average_precision[..., area_index])
        for limit_index, limit in enumerate(self._recall_limits):
            metrics[f"AR{limit}"] = _average_valid(recall[..., 0, limit_index])
        for suffix, area_index in AREA_RANGE_INDICES.items():
            metrics[f"AR{suffix}"] = _average_valid(recall[..., area_index, -1])
        return metrics

    def get_precision_curves(self) -> dict[str, np.ndarray]:
        """Return the 101-point precision-recall curve at IoU 0.5 of each class with ground truth."""
        curves = zip(self.dataset.classes, self._class_results.precision_curves, strict=True)
        return {category.name: curve for category, curve in curves if curve[0] > -1}

    def get_class_metrics(self) -> dict[str, dict[str, float | None]]:
        """Return AP and AP50 for each class with ground truth."""
        average_precision = self._class_results.average_precision[..., 0]
        return {
            category.name: {"AP": _average_valid(ap_per_iou), "AP50": float(ap_per_iou[0])}
            for category, ap_per_iou in zip(self.dataset.classes, average_precision, strict=True)
            if ap_per_iou[0] > -1
        }
