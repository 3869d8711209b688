"""Matching costs of the predicted boxes."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from ota_jax.assignment.costs import Cost
from ota_jax.assignment.pairs import Pairs, PairValues
from ota_jax.errors import require_positive
from ota_jax.geometry import boxes


@dataclass(frozen=True, kw_only=True)
class IoUCost(Cost):
    """The negative IoU, or the negative overlap of the assigner's geometry."""

    def measure(self, pairs: Pairs) -> PairValues:
        return -pairs.iou


@dataclass(frozen=True, kw_only=True)
class LogIoUCost(Cost):
    """The negative logarithm of the IoU: -log max(IoU + shift, floor).

    If the assigner has a geometry, its overlap replaces the IoU.
    """

    floor: float = boxes.EPSILON
    """The lower bound of the logarithm's argument."""
    shift: float = 0.0
    """The constant added to the IoU before `floor` is applied."""

    def measure(self, pairs: Pairs) -> PairValues:
        return -jnp.log(jnp.maximum(pairs.iou + self.shift, self.floor))

    @property
    def lower_bound(self) -> Array:
        return -jnp.log(jnp.maximum(1.0 + self.shift, self.floor))


@dataclass(frozen=True, kw_only=True)
class GIoUCost(Cost):
    """The negative generalized IoU."""

    def measure(self, pairs: Pairs) -> PairValues:
        return -boxes.giou(pairs.gt_boxes, pairs.boxes)


@dataclass(frozen=True, kw_only=True)
class L1Cost(Cost):
    """The L1 distance between `cxcywh` boxes, normalized by the image's width and height."""

    def compute_elementwise_loss(self, difference: Array) -> Array:
        """Compute the loss of each coordinate.

        Args:
            difference: The predicted coordinates minus the target coordinates.
        """
        return jnp.abs(difference)

    def measure(self, pairs: Pairs) -> PairValues:
        box_scale = boxes.extent(pairs.scene.targets.image_size)
        target = boxes.to_cxcywh(pairs.gt_boxes / box_scale)
        predicted = boxes.to_cxcywh(pairs.boxes / box_scale)
        coordinate_losses = (
            self.compute_elementwise_loss(predicted[..., i] - target[..., i]) for i in range(4)
        )
        return jnp.asarray(sum(coordinate_losses))


@dataclass(frozen=True, kw_only=True)
class SmoothL1Cost(L1Cost):
    """The smooth L1 distance between `cxcywh` boxes, normalized as in `L1Cost`."""

    beta: float = 1 / 9
    """The absolute difference below which the loss is quadratic."""

    def __post_init__(self) -> None:
        require_positive(self, "beta")

    def compute_elementwise_loss(self, difference: Array) -> Array:
        error = jnp.abs(difference)
        return jnp.where(error < self.beta, error**2 / (2 * self.beta), error - self.beta / 2)
