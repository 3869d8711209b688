"""Losses of dense heads, which predict per-class sigmoids at every anchor."""

from dataclasses import dataclass
from typing import Literal, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from ota_jax.assignment.class_costs import FocalCost, QualityFocalCost
from ota_jax.assignment.structures import Assignment, Scene
from ota_jax.core.config import PytreeConfig
from ota_jax.core.dtypes import promote_to_float32
from ota_jax.core.loss_terms import LossTerm, LossTerms
from ota_jax.errors import require, validate_choices
from ota_jax.geometry import boxes
from ota_jax.losses.positives import Positives

Quality = Literal["iou", "pixel_iou", "centerness", "assigned"]
ClassLoss = Literal["focal", "quality_focal"]


def _get_objectness_logits(scene: Scene) -> Float[Array, " anchors"]:
    logits = scene.predictions.objectness_logits
    require(logits is not None, "This loss needs objectness_logits in the predictions, got None.")
    return promote_to_float32(jnp.asarray(logits))


def compute_binary_cross_entropy(logits: Array, targets: Array) -> Array:
    """Compute the elementwise sigmoid cross-entropy.

    Args:
        logits: Sigmoid logits of any shape.
        targets: Target probabilities in [0, 1].
    """
    return jax.nn.softplus(logits) - targets * logits


@jax.jit
def yolox_loss(scene: Scene, assignment: Assignment, l1: ArrayLike = False) -> LossTerms:
    """Compute YOLOX's box, objectness, class and L1 losses, normalized by the positive count.

    Args:
        scene: The predictions, targets and anchors of one image.
        assignment: The labels of `scene`.
        l1: Whether to enable the L1 loss, which is otherwise 0. It may be traced.
    """
    positives = Positives.from_assignment(scene, assignment)
    objectness_loss = compute_binary_cross_entropy(
        _get_objectness_logits(scene), jnp.minimum(positives.get_anchor_weights(), 1)
    )
    class_logits = promote_to_float32(scene.predictions.class_logits)
    background_loss = jax.nn.softplus(class_logits).sum(axis=1)
    strides = positives.gather(positives.scene.anchors.strides)[:, None]

    def encode_boxes(xyxy_boxes: Array) -> Array:
        center, size = jnp.split(boxes.to_cxcywh(xyxy_boxes) / strides, 2, axis=1)
        return jnp.hstack([center, jnp.log(jnp.maximum(size, 0) + 1e-8)])

    error = encode_boxes(positives.boxes) - encode_boxes(positives.gt_boxes)
    box_loss = 1 - boxes.iou(positives.boxes, positives.gt_boxes) ** 2
    class_loss = positives.gather(background_loss) - positives.iou * positives.logits
    # Unlike `jnp.abs`, error * sign(error) has zero gradient at 0, which matches PyTorch.
    l1_loss = (error * jnp.sign(error)).sum(axis=1)
    totals = {
        "box": 5 * positives.compute_weighted_sum(box_loss),
        "objectness": jnp.where(positives.not_ignored, objectness_loss, 0).sum(),
        "class": positives.compute_weighted_sum(class_loss),
        "l1": jnp.asarray(l1) * positives.compute_weighted_sum(l1_loss),
    }
    return {name: LossTerm(total, positives.count) for name, total in totals.items()}


def compute_focal_term(positives: Positives) -> LossTerm:
    """Compute the focal loss over all anchors and classes, normalized by the positive count.

    Args:
        positives: The weighted positive pairs. Ignored anchors contribute no loss.
    """
    focal = FocalCost()
    positive_loss = focal.compute_positive_loss(positives.logits)
    total = positives.sum_class_loss(positive_loss, focal.compute_negative_loss)
    return LossTerm(total, positives.count)


def compute_quality_focal_term(positives: Positives, assignment: Assignment) -> LossTerm:
    """Compute the quality focal loss over all anchors and classes (Li et al., 2020).

    As in RTMDet, the normalizer is the sum of the targets, and at least 1.

    Args:
        positives: The weighted positive pairs. Ignored anchors contribute no loss.
        assignment: Its `quality` is the target of each positive. If that is None, the IoU is.
    """
    focal = QualityFocalCost()
    quality = _get_assigned_quality(positives, assignment)
    positive_loss = focal.compute_elementwise_loss(positives.logits, quality)
    total = positives.sum_class_loss(positive_loss, focal.compute_negative_loss)
    return LossTerm(total, positives.compute_weighted_sum(quality))


def compute_class_term(
    class_loss: ClassLoss, positives: Positives, assignment: Assignment
) -> LossTerm:
    """Compute the class loss of a head whose class logits are trained at every anchor.

    Args:
        class_loss: Selects `compute_focal_term` or `compute_quality_focal_term`.
        positives: The weighted positive pairs.
        assignment: The labels that `positives` was built from.
    """
    if class_loss == "quality_focal":
        return compute_quality_focal_term(positives, assignment)
    return compute_focal_term(positives)


def _get_assigned_quality(positives: Positives, assignment: Assignment) -> Float[Array, " pairs"]:
    return positives.iou if assignment.quality is None else positives.gather(assignment.quality)


def compute_centerness(
    points: Float[Array, "pairs 2"], gt_boxes: Float[Array, "pairs 4"]
) -> Float[Array, " pairs"]:
    """Compute FCOS's centerness: 1 at the box center, and 0 on and outside the boundary.

    Args:
        points: Anchor points, (x, y) in pixels.
        gt_boxes: The ground-truth box of each point, `xyxy` in pixels.
    """
    left, top, right, bottom = boxes.compute_side_distances(points, gt_boxes)

    def compute_min_max_ratio(a: Array, b: Array) -> Array:
        return jnp.maximum(jnp.minimum(a, b), 0) / jnp.maximum(jnp.maximum(a, b), boxes.EPSILON)

    return jnp.sqrt(compute_min_max_ratio(left, right) * compute_min_max_ratio(top, bottom))


@dataclass(frozen=True, kw_only=True)
class FCOSLoss(PytreeConfig):
    """Focal loss, GIoU loss, and binary cross-entropy for a branch that predicts box quality.

    The defaults are OTA's.
    """

    quality: Quality = "iou"
    """The target of the quality branch. "assigned" is `Assignment.quality`, or the IoU if that is
    None. "pixel_iou" adds 1 to every width and height, as PAA's code does."""
    quality_weight: float = 0.5
    """The weight of the quality loss, which is reported as "objectness"."""
    box_weight: float = 2.0
    """The weight of the GIoU loss."""
    weigh_boxes: bool = False
    """Whether the box loss is an average weighted by the quality target."""
    class_loss: ClassLoss = "focal"
    """The class loss. With "quality_focal" the class score learns `Assignment.quality`, or the IoU
    if that is None, and inference does not use the quality branch."""

    def __post_init__(self) -> None:
        validate_choices(self)

    @classmethod
    def fcos(cls, box_weight: float = 1.0) -> Self:
        """Return FCOS's loss.

        Args:
            box_weight: The weight of the GIoU loss. ATSS uses 2.
        """
        return cls(
            quality="centerness", quality_weight=1.0, box_weight=box_weight, weigh_boxes=True
        )

    @classmethod
    def paa(cls) -> Self:
        """Return PAA's loss."""
        return cls(quality="pixel_iou", box_weight=1.3, weigh_boxes=True)

    @classmethod
    def rtmdet(cls) -> Self:
        """Return RTMDet's loss: quality focal loss, a weighted GIoU loss, and no quality branch."""
        return cls(
            class_loss="quality_focal", quality="assigned", quality_weight=0.0, weigh_boxes=True
        )

    @jax.jit
    def __call__(self, scene: Scene, assignment: Assignment) -> LossTerms:
        """Compute the "class", "box" and "objectness" loss terms.

        Args:
            scene: The predictions, targets and anchors of one image.
            assignment: The labels of `scene`.
        """
        positives = Positives.from_assignment(scene, assignment)
        quality = self._compute_quality_target(positives, assignment)
        if self.weigh_boxes:
            is_clamped = self.quality == "centerness" or self.class_loss == "quality_focal"
            min_normalizer = 1.0 if is_clamped else boxes.EPSILON
            box_loss = positives.compute_weighted_sum(quality * (1 - positives.giou))
            box_term = LossTerm(box_loss, positives.compute_weighted_sum(quality), min_normalizer)
        else:
            box_term = LossTerm(positives.compute_weighted_sum(1 - positives.giou), positives.count)
        quality_logits = positives.gather(_get_objectness_logits(scene))
        cross_entropy = compute_binary_cross_entropy(quality_logits, quality)
        quality_loss = positives.compute_weighted_sum(cross_entropy)
        return {
            "class": compute_class_term(self.class_loss, positives, assignment),
            "box": box_term.scale(self.box_weight),
            "objectness": LossTerm(self.quality_weight * quality_loss, positives.count),
        }

    def _compute_quality_target(
        self, positives: Positives, assignment: Assignment
    ) -> Float[Array, " pairs"]:
        if self.quality == "centerness":
            points = positives.gather(positives.scene.anchors.points)
            return compute_centerness(points, positives.gt_boxes)
        if self.quality == "pixel_iou":
            predicted_boxes = boxes.to_inclusive_coordinates(positives.boxes)
            gt_boxes = boxes.to_inclusive_coordinates(positives.gt_boxes)
            return jax.lax.stop_gradient(boxes.iou(predicted_boxes, gt_boxes))
        if self.quality == "assigned":
            return _get_assigned_quality(positives, assignment)
        return positives.iou
