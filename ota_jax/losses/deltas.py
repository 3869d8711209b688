"""Losses of heads that predict boxes as deltas from anchor boxes: RetinaNet and Faster R-CNN."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ota_jax.assignment.box_costs import SmoothL1Cost
from ota_jax.assignment.structures import Assignment, Scene
from ota_jax.core.loss_terms import LossTerm, LossTerms
from ota_jax.geometry.box_coding import encode_deltas
from ota_jax.losses.dense import ClassLoss, compute_binary_cross_entropy, compute_class_term
from ota_jax.losses.positives import Positives
from ota_jax.losses.sets import compute_softmax_term

BOX_CODER_WEIGHTS = (10.0, 10.0, 5.0, 5.0)
"""The scale factors of the RoI head's (dx, dy, dw, dh) regression targets."""


def _compute_delta_errors(positives: Positives) -> Float[Array, "pairs 4"]:
    anchor_boxes = positives.gather(positives.scene.anchors.boxes)
    predicted_deltas = encode_deltas(positives.boxes, anchor_boxes)
    return predicted_deltas - encode_deltas(positives.gt_boxes, anchor_boxes)


def _compute_smooth_l1(
    errors: Float[Array, "pairs 4"], beta: float = 1 / 9
) -> Float[Array, " pairs"]:
    return SmoothL1Cost(beta=beta).compute_elementwise_loss(errors).sum(axis=1)


def compute_retinanet_loss(
    scene: Scene, assignment: Assignment, class_loss: ClassLoss = "focal"
) -> LossTerms:
    """Compute RetinaNet's class loss, and the L1 loss of its box deltas.

    Args:
        scene: The predictions, targets and anchors of one image.
        assignment: The labels of `scene`.
        class_loss: The focal loss, or the quality focal loss.
    """
    positives = Positives.from_assignment(scene, assignment)
    box_loss = positives.compute_weighted_sum(jnp.abs(_compute_delta_errors(positives)).sum(axis=1))
    class_term = compute_class_term(class_loss, positives, assignment)
    return {"class": class_term, "box": LossTerm(box_loss, positives.count)}


def compute_rpn_loss(scene: Scene, assignment: Assignment) -> LossTerms:
    """Compute the RPN's class and box losses, normalized by the number of non-ignored anchors.

    Args:
        scene: The predictions, targets and anchors of one image.
        assignment: The labels of `scene`.
    """
    positives = Positives.from_assignment(scene, assignment)
    logits = scene.predictions.class_logits[:, 0].astype(jnp.float32)
    cross_entropy = compute_binary_cross_entropy(
        logits, jnp.minimum(positives.get_anchor_weights(), 1)
    )
    anchor_count = positives.not_ignored.sum(dtype=jnp.float32)
    class_loss = jnp.where(positives.not_ignored, cross_entropy, 0).sum()
    box_loss = positives.compute_weighted_sum(_compute_smooth_l1(_compute_delta_errors(positives)))
    return {"class": LossTerm(class_loss, anchor_count), "box": LossTerm(box_loss, anchor_count)}


def compute_roi_loss(
    scene: Scene, assignment: Assignment, smooth_l1_beta: float = 1 / 9
) -> LossTerms:
    """Compute the RoI head's losses. Its class logits feed a softmax with no-object last.

    Args:
        scene: The predictions, targets and anchors of one image.
        assignment: The labels of `scene`.
        smooth_l1_beta: The absolute error below which the box loss is quadratic.
    """
    positives = Positives.from_assignment(scene, assignment)
    class_term = compute_softmax_term(positives)
    errors = _compute_delta_errors(positives) * jnp.array(BOX_CODER_WEIGHTS)
    box_loss = positives.compute_weighted_sum(_compute_smooth_l1(errors, smooth_l1_beta))
    return {"class": class_term, "box": LossTerm(box_loss, class_term.normalizer)}
