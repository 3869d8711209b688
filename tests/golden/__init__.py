"""Inputs and outputs recorded from the original PyTorch code; see README.md here."""

import os
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import ota_jax as oj

GOLDEN_DIRECTORY = Path(os.environ.get("OTA_JAX_GOLDEN", Path(__file__).parent))


def list_case_names(method):
    """Return the sorted names of the cases recorded for `method`."""
    case_names = sorted(path.stem for path in (GOLDEN_DIRECTORY / method).glob("*.npz"))
    assert case_names, f"No .npz files in {GOLDEN_DIRECTORY / method}."
    return case_names


def load_case(method, name):
    """Load the arrays of one recorded case."""
    return dict(np.load(GOLDEN_DIRECTORY / method / f"{name}.npz"))


def list_cases(*methods):
    """Return (method, name) for every recorded case of `methods`."""
    return [(method, name) for method in methods for name in list_case_names(method)]


def _pad_targets(boxes, labels, image_size):
    # Using only two slot counts limits recompilation.
    slot_count = 12 if len(boxes) <= 12 else 100
    return oj.Targets.pad(boxes, labels, slots=slot_count, image_size=image_size)


def make_dense_scene(case):
    """Build the predictions, targets and anchors of a dense head's case."""
    image_size = case["image_size"].tolist()
    points = case["points"]
    strides = np.unique(case["strides"]).tolist()
    is_in_first_cell = (points == points[0]).all(axis=1) & (case["strides"] == strides[0])
    anchors_per_cell = int(is_in_first_cell.sum())
    offset = points[0, 0] / strides[0]
    anchors = oj.Anchors.grid(image_size, strides, offset, scales=(8,) * anchors_per_cell)
    anchors = replace(anchors, boxes=jnp.asarray(case.get("anchor_boxes", anchors.boxes)))
    np.testing.assert_array_equal(anchors.points, points)
    targets = _pad_targets(case["gt_boxes"], case["gt_labels"], image_size)
    predictions = oj.Predictions(
        jnp.asarray(case.get("pred_boxes", anchors.boxes)),
        jnp.asarray(case.get("class_logits", np.zeros((len(anchors), 8), np.float32))),
        jnp.asarray(case["objectness_logits"]) if "objectness_logits" in case else None,
    )
    return oj.Scene(predictions, targets, anchors)


def make_detr_inputs(case):
    """Build the predictions of all decoder layers and the targets, with boxes in pixels."""
    image_size = case["image_size"]
    box_scale = oj.boxes.extent(image_size)
    gt_boxes = oj.boxes.from_cxcywh(case["gt_boxes"]) * box_scale
    targets = _pad_targets(gt_boxes, case["gt_labels"], image_size)
    predicted_boxes = oj.boxes.from_cxcywh(case["pred_boxes"]) * box_scale
    return oj.Predictions(predicted_boxes, jnp.asarray(case["class_logits"])), targets
