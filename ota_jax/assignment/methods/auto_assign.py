"""AutoAssign (Zhu et al., 2020, arXiv:2007.03496): differentiable label assignment."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from ota_jax.assignment.base import Assigner
from ota_jax.assignment.candidates import AllAnchors
from ota_jax.assignment.class_costs import compute_safe_log
from ota_jax.assignment.pairs import Pairs, PairValues
from ota_jax.assignment.scene import sanitize_scene
from ota_jax.assignment.structures import IGNORED, Assignment, Scene
from ota_jax.core.dtypes import promote_to_float32
from ota_jax.core.loss_terms import LossTerm, LossTerms
from ota_jax.geometry import boxes

EPSILON = 1e-12


@dataclass(frozen=True, kw_only=True)
class AutoAssign(Assigner):
    """Treats each point inside a box as both positive and negative, with learned weights.

    Training uses `loss`. The labels are only diagnostic: they mark the points that have at least
    half of their ground truth's maximum weight.
    """

    mean: float | Array = 0.0
    """The mean of the Gaussian center prior, in strides: a scalar, or `[classes, 2]` for x and y."""
    deviation: float | Array = 1.0
    """The standard deviation of the Gaussian center prior, with the units and shape of `mean`."""

    def init_params(self, classes: int) -> dict[str, Array]:
        return {
            "mean": jnp.full((classes, 2), self.mean),
            "deviation": jnp.full((classes, 2), self.deviation),
        }

    def assign(self, scene: Scene) -> Assignment:
        pairs = AllAnchors(margin=0.0)(scene)
        weight = jnp.exp(3 * _compute_confidence(pairs)) * self._compute_center_prior(pairs)
        pairs, status = pairs.mask_non_finite(weight)
        max_weight = weight.max(axis=1, keepdims=True, where=pairs.allowed, initial=EPSILON)
        return pairs.settle(weight >= max_weight / 2, -weight)._replace(status=status)

    def loss(self, scene: Scene, assignment: Assignment) -> LossTerms:
        """Compute the positive, negative and center prior losses of one image.

        Args:
            scene: The predictions, targets and anchors.
            assignment: Used only to exclude ignored anchors from the negative loss.
        """
        pairs = AllAnchors(margin=0.0)(sanitize_scene(scene))
        valid = scene.targets.valid
        prior = self._compute_center_prior(pairs)
        confidence = _compute_confidence(pairs)
        weight = jnp.exp(3 * confidence) * prior
        gt_confidence = (weight * confidence).sum(axis=1) / jnp.maximum(weight.sum(axis=1), EPSILON)
        gt_count = valid.sum(dtype=prior.dtype)
        prior_mass = prior.sum()
        negative_loss = _compute_negative_loss(pairs, not_ignored=assignment.gt_index != IGNORED)
        prior_loss = jnp.where(prior_mass > EPSILON, gt_count / jnp.maximum(prior_mass, EPSILON), 0)
        log_likelihood = jnp.where(valid, compute_safe_log(gt_confidence), 0).sum()
        return {
            "positive": LossTerm(-0.25 * log_likelihood, gt_count),
            # With a gradient in this normalizer, a wider prior would lower the negative loss.
            "negative": LossTerm(0.75 * negative_loss, jax.lax.stop_gradient(prior_mass)),
            "prior": LossTerm(0.75 * prior_loss, jnp.ones(())),
        }

    def _compute_center_prior(self, pairs: Pairs) -> PairValues:
        scene = pairs.scene
        parameter_shape = (scene.predictions.class_logits.shape[1], 2)
        mean = jnp.broadcast_to(self.mean, parameter_shape)[scene.targets.labels]
        std = jnp.broadcast_to(self.deviation, parameter_shape)[scene.targets.labels]
        center = boxes.centers(scene.targets.boxes)
        squared_distance = 0
        for axis in range(2):
            offset = (scene.anchors.points[:, axis] - center[:, axis, None]) / scene.anchors.strides
            squared_distance += ((offset - mean[:, axis, None]) / std[:, axis, None]) ** 2
        return jnp.where(pairs.allowed, jnp.exp(-squared_distance / 2), 0)


def _compute_objectness(scene: Scene) -> Float[Array, " anchors"]:
    logits = scene.predictions.objectness_logits
    if logits is None:
        return jnp.ones(len(scene.anchors))
    return jax.nn.sigmoid(promote_to_float32(logits))


def _compute_score(pairs: Pairs) -> PairValues:
    return jax.nn.sigmoid(pairs.logits) * _compute_objectness(pairs.scene)


def _compute_confidence(pairs: Pairs) -> PairValues:
    return _compute_score(pairs) * jnp.exp(-5 * (1 - boxes.giou(pairs.gt_boxes, pairs.boxes)))


def _compute_score_focal_loss(score: Array) -> Array:
    """Compute -score² log(1 - score), with the logarithm's argument bounded below.

    `FocalCost` does not apply: `score` is a weighted product of two sigmoids, not a logit.
    """
    return -(score**2) * jnp.log1p(-jnp.minimum(score, 1 - 1e-7))


def _compute_negative_loss(pairs: Pairs, not_ignored: Bool[Array, " anchors"]) -> Float[Array, ""]:
    """Sum the focal loss of all scores, each down-weighted by its anchor's maximum IoU."""
    scene = pairs.scene
    is_inside = pairs.allowed
    iou = jnp.where(scene.targets.valid[:, None], jax.lax.stop_gradient(pairs.iou), 0)
    # The IoU weight 1 / (1 - IoU) is min-max normalized within each ground-truth box.
    iou_weight = jnp.broadcast_to(1 / jnp.maximum(1 - iou.max(axis=0), EPSILON), is_inside.shape)
    min_weight = iou_weight.min(axis=1, keepdims=True, where=is_inside, initial=1 / EPSILON)
    max_weight = iou_weight.max(axis=1, keepdims=True, where=is_inside, initial=0)
    iou_weight = (iou_weight - min_weight + EPSILON) / (max_weight - min_weight + EPSILON)
    negative_weight = 1 - jnp.where(is_inside, iou_weight, 0)

    # Where boxes of one class overlap, the authors' code uses the weight of the last one.
    is_later_same_class = jnp.triu(scene.targets.labels[:, None] == scene.targets.labels, k=1)
    later_overlap_count = is_later_same_class.astype(jnp.bfloat16) @ is_inside.astype(jnp.bfloat16)
    is_last = is_inside & (later_overlap_count == 0)

    unweighted_loss = _compute_score_focal_loss(_compute_score(pairs))
    weighted_loss = _compute_score_focal_loss(_compute_score(pairs) * negative_weight)
    loss_correction = pairs.anchor_sum(unweighted_loss - weighted_loss, is_last)
    probabilities = jax.nn.sigmoid(promote_to_float32(scene.predictions.class_logits))
    scores = probabilities * _compute_objectness(scene)[:, None]
    anchor_loss = _compute_score_focal_loss(scores).sum(axis=1) - loss_correction
    return jnp.where(not_ignored, anchor_loss, 0).sum()
