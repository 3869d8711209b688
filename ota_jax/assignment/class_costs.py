"""Matching costs of the predicted classes.

Classes other than the ground truth's contribute equally to a match and to the background. They
cancel in `measure`, so it has no class axis.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ota_jax.assignment.costs import Cost
from ota_jax.assignment.pairs import Pairs, PairValues
from ota_jax.core.activations import compute_sigmoid_and_softplus
from ota_jax.core.barriers import materialize_on_cpu
from ota_jax.core.dtypes import promote_to_float32

LOG_FLOOR = -100.0
"""The lower bound to which PyTorch's binary cross-entropy clamps a logarithm."""


def _sum_over_classes(pairs: Pairs, compute_loss: Callable[[Array], Array]) -> PairValues:
    """Return the sum of an elementwise loss over the class logits of each pair's anchor."""

    def sum_losses(class_logits: Array) -> Array:
        losses = compute_loss(promote_to_float32(class_logits))
        # On a CPU, a reduction that absorbs the elementwise operations stores each of their results.
        return materialize_on_cpu(losses).sum(axis=-1)

    return pairs.map_anchors(sum_losses, pairs.scene.predictions.class_logits)


@dataclass(frozen=True, kw_only=True)
class FocalCost(Cost):
    """The sigmoid focal loss of the class logits: -alpha_t (1 - p_t)^gamma log p_t."""

    alpha: float = 0.25
    """The weight of positive targets. Negative targets have weight 1 - alpha."""
    gamma: float = 2
    """The focusing exponent, which down-weights well-classified examples."""

    def compute_positive_loss(self, logits: Array) -> Array:
        """Compute the elementwise focal loss for a target of 1.

        Args:
            logits: Sigmoid logits of any shape.
        """
        return self._compute_focal_loss(-logits, self.alpha)

    def compute_negative_loss(self, logits: Array) -> Array:
        """Compute the elementwise focal loss for a target of 0.

        Args:
            logits: Sigmoid logits of any shape.
        """
        return self._compute_focal_loss(logits, 1 - self.alpha)

    def _compute_focal_loss(self, error_logits: Array, alpha_t: float) -> Array:
        """Compute the focal loss, where sigmoid(error_logits) = 1 - p_t."""
        error, cross_entropy = compute_sigmoid_and_softplus(error_logits)
        return alpha_t * error**self.gamma * cross_entropy

    def measure(self, pairs: Pairs) -> PairValues:
        return pairs.map_logits(
            lambda logits: self.compute_positive_loss(logits) - self.compute_negative_loss(logits)
        )

    def background(self, pairs: Pairs) -> PairValues:
        return _sum_over_classes(pairs, self.compute_negative_loss)


@dataclass(frozen=True, kw_only=True)
class QualityFocalCost(Cost):
    """The quality focal loss of the class logits, |y - p|^beta · BCE(p, y), as in RTMDet.

    The target y is the pair's IoU, or the geometry's overlap, for the ground-truth class, and 0 for
    the other classes.
    """

    beta: float = 2
    """The focusing exponent, which down-weights scores that are near their target."""

    def compute_elementwise_loss(self, logits: Array, quality: ArrayLike) -> Array:
        """Compute the elementwise quality focal loss.

        Args:
            logits: Sigmoid logits of any shape.
            quality: The target scores in [0, 1], which broadcast to `logits`.
        """
        score, softplus = compute_sigmoid_and_softplus(logits)
        return jnp.abs(score - quality) ** self.beta * (softplus - quality * logits)

    def compute_negative_loss(self, logits: Array) -> Array:
        """Compute the elementwise quality focal loss for a target of 0.

        Args:
            logits: Sigmoid logits of any shape.
        """
        score, softplus = compute_sigmoid_and_softplus(logits)
        return score**self.beta * softplus

    def measure(self, pairs: Pairs) -> PairValues:
        positive_loss = self.compute_elementwise_loss(pairs.logits, pairs.iou)
        return positive_loss - self.compute_negative_loss(pairs.logits)

    def background(self, pairs: Pairs) -> PairValues:
        return _sum_over_classes(pairs, self.compute_negative_loss)

    @property
    def lower_bound(self) -> float:
        return 0.0


@dataclass(frozen=True, kw_only=True)
class CrossEntropyCost(Cost):
    """The cross-entropy of the class scores.

    With sigmoids it is YOLOX's: a score is √(class probability · objectness), or the class
    probability alone if there is no objectness. With a softmax it is -log p.
    """

    softmax: bool = False
    """Whether class logits feed a softmax with no-object last, instead of per-class sigmoids."""

    def measure(self, pairs: Pairs) -> PairValues:
        if self.softmax:
            return -_compute_log_softmax(pairs)
        objectness_logits = jax.tree.map(pairs.gather, pairs.scene.predictions.objectness_logits)

        def compute_cost(logits: Array) -> Array:
            score = _compute_joint_score(logits, objectness_logits)
            return compute_safe_log(1 - score) - compute_safe_log(score)

        return pairs.map_logits(compute_cost)

    def background(self, pairs: Pairs) -> PairValues | float:
        if self.softmax:
            return 0.0

        def compute_background_loss(class_logits: Array, objectness_logits: Array | None) -> Array:
            if objectness_logits is not None:
                objectness_logits = objectness_logits[..., None]
            scores = _compute_joint_score(class_logits, objectness_logits)
            return -compute_safe_log(1 - scores).sum(axis=-1)

        predictions = pairs.scene.predictions
        return pairs.map_anchors(
            compute_background_loss, predictions.class_logits, predictions.objectness_logits
        )

    @property
    def lower_bound(self) -> float:
        return 0.0


@dataclass(frozen=True, kw_only=True)
class ProbabilityCost(Cost):
    """The negative probability of the ground-truth class, as in DETR."""

    softmax: bool = False
    """Whether class logits feed a softmax with no-object last, instead of per-class sigmoids."""

    def measure(self, pairs: Pairs) -> PairValues:
        if self.softmax:
            return -jnp.exp(_compute_log_softmax(pairs))
        return -jax.nn.sigmoid(pairs.logits)


def _compute_log_softmax(pairs: Pairs) -> PairValues:
    def compute_log_normalizer(class_logits: Array) -> Array:
        return jax.nn.logsumexp(promote_to_float32(class_logits), axis=-1)

    class_logits = pairs.scene.predictions.class_logits
    return pairs.logits - pairs.map_anchors(compute_log_normalizer, class_logits)


def _compute_joint_score(class_logits: Array, objectness_logits: Array | None) -> Array:
    probability = jax.nn.sigmoid(promote_to_float32(class_logits))
    if objectness_logits is None:
        return probability
    return jnp.sqrt(probability * jax.nn.sigmoid(promote_to_float32(objectness_logits)))


def compute_safe_log(values: Array) -> Array:
    """Compute the elementwise logarithm.

    Args:
        values: Non-negative values. At 0 the result is `LOG_FLOOR`, with zero gradient.
    """
    return jnp.where(values == 0, LOG_FLOOR, jnp.log(jnp.where(values == 0, 1, values)))
