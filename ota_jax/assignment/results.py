"""Construction of an `Assignment`."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from ota_jax.assignment.structures import Assignment, Scene
from ota_jax.core.status import Status
from ota_jax.geometry import boxes


def build_assignment_from_labels(
    scene: Scene,
    gt_index: Int[Array, " anchors"],
    *,
    ambiguous: Bool[Array, " anchors"],
    k: Int[Array, " gt"],
) -> Assignment:
    """Build an `Assignment` from per-anchor labels. On dense pairs this is the faster way.

    Args:
        scene: The predictions, targets and anchors.
        gt_index: The ground-truth index of each anchor, `BACKGROUND` or `IGNORED`.
        ambiguous: True for anchors that more than one ground truth selected.
        k: The number of anchors that each ground truth requested.
    """
    is_positive = gt_index >= 0
    clipped_index = jnp.maximum(gt_index, 0)
    positive_counts = jnp.zeros(len(k), jnp.int32)
    positive_counts = positive_counts.at[clipped_index].add(is_positive.astype(jnp.int32))
    iou = boxes.iou(scene.targets.boxes[clipped_index], scene.predictions.boxes)
    matched_iou = jnp.where(is_positive, iou, 0)
    return assemble_assignment(scene, gt_index, matched_iou, ambiguous, k, positive_counts)


def assemble_assignment(
    scene: Scene,
    gt_index: Array,
    matched_iou: Array,
    ambiguous: Array,
    k: Array,
    positive_counts: Array,
) -> Assignment:
    """Build an `Assignment` with hard labels, no marginal error and `Status.OK`."""
    return Assignment(
        gt_index=gt_index.astype(jnp.int32),
        matched_iou=matched_iou,
        ambiguous=ambiguous,
        k=k,
        positives=positive_counts,
        unmatched=scene.targets.valid & (positive_counts == 0),
        marginal_error=jnp.zeros((), matched_iou.dtype),
        status=jnp.int32(Status.OK),
    )
