"""The positive pairs of a loss, in one representation for hard and soft labels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ota_jax.assignment.scene import sanitize_scene
from ota_jax.assignment.structures import IGNORED, Assignment, Scene
from ota_jax.core.activations import select_class_logits
from ota_jax.core.dtypes import promote_to_float32
from ota_jax.geometry import boxes


@dataclass(frozen=True)
class Positives:
    """A flat list of weighted (anchor, ground truth) pairs."""

    scene: Scene
    """The predictions, targets and anchors that the pairs index."""
    anchor: Int[Array, " pairs"] | None
    """The anchor index of each pair. None if there is one pair per anchor, in order."""
    gt: Int[Array, " pairs"]
    """The ground-truth index of each pair."""
    weight: Float[Array, " pairs"]
    """The loss weight of each pair, which is 0 unless the pair is positive."""
    not_ignored: Bool[Array, " anchors"]
    """True for anchors that are not ignored."""

    @classmethod
    def from_assignment(cls, scene: Scene, assignment: Assignment) -> Self:
        """Build the pairs from `assignment.shares` if it is set, and from `gt_index` otherwise.

        An out-of-range class label cannot raise an error under `jit`, so it makes the weights NaN.

        Args:
            scene: The predictions, targets and anchors of one image.
            assignment: The labels of `scene`.
        """
        scene = sanitize_scene(scene)
        not_ignored = assignment.gt_index != IGNORED
        labels = scene.targets.labels
        class_count = scene.predictions.class_logits.shape[1]
        has_invalid_label = ((labels < 0) | (labels >= class_count)).any()
        scale = jnp.where(has_invalid_label, jnp.nan, jnp.float32(1))
        soft_labels = assignment.shares
        if soft_labels is None:
            anchor_index = None
            gt_index = jnp.maximum(assignment.gt_index, 0)
            weight = assignment.foreground
        else:
            slot_count, window_size = soft_labels.index.shape
            gt_index = jnp.arange(slot_count).repeat(window_size)
            anchor_index = soft_labels.index.ravel()
            weight = (soft_labels.weight * not_ignored[soft_labels.index]).ravel()
        return cls(scene, anchor_index, gt_index, scale * weight, not_ignored)

    def gather(self, values: Array) -> Array:
        """Gather each pair's entry, promoted to float32.

        Args:
            values: An array whose leading axis is `anchors`.
        """
        return promote_to_float32(values if self.anchor is None else values[self.anchor])

    def compute_weighted_sum(self, values: Float[Array, " pairs"]) -> Float[Array, ""]:
        """Compute the weighted sum over pairs.

        Args:
            values: One value per pair. Values with weight 0 are excluded, even if non-finite.
        """
        return (self.weight * jnp.where(self.weight > 0, values, 0)).sum()

    def sum_class_loss(
        self, positive_loss: Float[Array, " pairs"], compute_negative_loss: Callable[[Array], Array]
    ) -> Float[Array, ""]:
        """Sum the negative loss of all sigmoid logits, with `positive_loss` substituted at the pairs.

        Args:
            positive_loss: The loss of each pair's ground-truth class.
            compute_negative_loss: Maps logits to their elementwise loss for a target of 0.
        """
        negative_loss = compute_negative_loss(
            promote_to_float32(self.scene.predictions.class_logits)
        )
        background_loss = jnp.where(self.not_ignored[:, None], negative_loss, 0).sum()
        # An anchor that occurs in several pairs has its background loss subtracted only once.
        multiplicity = self.gather(jnp.maximum(self.get_anchor_weights(), 1))
        loss_correction = positive_loss - compute_negative_loss(self.logits) / multiplicity
        return background_loss + self.compute_weighted_sum(loss_correction)

    def get_anchor_weights(self) -> Float[Array, " anchors"]:
        """Return the total weight of each anchor's pairs."""
        if self.anchor is None:
            return self.weight
        return jnp.zeros(len(self.not_ignored), self.weight.dtype).at[self.anchor].add(self.weight)

    @property
    def count(self) -> Float[Array, ""]:
        """The weighted number of positives."""
        return self.weight.sum()

    @cached_property
    def gt_boxes(self) -> Float[Array, "pairs 4"]:
        """The ground-truth box of each pair."""
        return self.scene.targets.boxes[self.gt]

    @cached_property
    def boxes(self) -> Float[Array, "pairs 4"]:
        """The predicted box of each pair."""
        return self.gather(self.scene.predictions.boxes)

    @cached_property
    def logits(self) -> Float[Array, " pairs"]:
        """The predicted logit of the ground-truth class."""
        class_logits = self.scene.predictions.class_logits
        labels = self.scene.targets.labels[self.gt]
        if self.anchor is None:
            return select_class_logits(class_logits, labels)
        return promote_to_float32(class_logits[self.anchor, labels])

    @cached_property
    def iou(self) -> Float[Array, " pairs"]:
        """The IoU of the predicted box with the ground-truth box, without gradient."""
        return jax.lax.stop_gradient(boxes.iou(self.boxes, self.gt_boxes))

    @property
    def giou(self) -> Float[Array, " pairs"]:
        """The generalized IoU of the predicted box with the ground-truth box."""
        return boxes.giou(self.boxes, self.gt_boxes)
