"""Max-IoU label assignment, as in Faster R-CNN and RetinaNet."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from ota_jax.assignment.anchor_overlaps import compute_anchor_overlaps
from ota_jax.assignment.base import Assigner, replace_boxes_with_anchors
from ota_jax.assignment.head import HeadSpec
from ota_jax.assignment.results import build_assignment_from_labels
from ota_jax.assignment.structures import BACKGROUND, IGNORED, Assignment, Scene
from ota_jax.errors import require


@dataclass(frozen=True, kw_only=True)
class MaxIoU(Assigner):
    """Assigns each anchor box to its highest-IoU ground truth. The defaults are RetinaNet's."""

    low: float = 0.4
    """The IoU threshold below which an anchor is background."""
    high: float = 0.5
    """The minimum IoU of a positive. Anchors with an IoU in [low, high) are ignored."""
    rescue: bool = True
    """Whether to allow low-quality matches: each ground truth's highest-IoU anchors are positive
    even below `high`. Each is assigned to its own highest-IoU ground truth."""

    def __post_init__(self) -> None:
        require(
            0 <= self.low <= self.high <= 1,
            f"MaxIoU requires 0 <= low <= high <= 1, got low={self.low}, high={self.high}.",
        )

    @classmethod
    def rpn(cls) -> Self:
        """Return the configuration of Faster R-CNN's RPN."""
        return cls(low=0.3, high=0.7)

    @classmethod
    def second_stage(cls) -> Self:
        """Return the configuration of Faster R-CNN's RoI head."""
        return cls(low=0.5, high=0.5, rescue=False)

    def adapt_to(self, head: HeadSpec) -> Self:
        return self.rpn() if head.is_proposal_network else self

    def assign(self, scene: Scene) -> Assignment:
        max_iou, best_gt_index, selection_count, k = compute_anchor_overlaps(
            scene, lambda best_iou: jnp.minimum(best_iou, self.high) if self.rescue else self.high
        )
        unselected_label = jnp.where((max_iou >= self.low) & (max_iou > 0), IGNORED, BACKGROUND)
        gt_index = jnp.where(selection_count > 0, best_gt_index, unselected_label)
        return build_assignment_from_labels(
            replace_boxes_with_anchors(scene), gt_index, ambiguous=selection_count > 1, k=k
        )


def sample_labels(
    assignment: Assignment, key: Array, sample_count: int, positive_fraction: float
) -> Assignment:
    """Randomly sample positive and background anchors, and mark all others as ignored.

    Args:
        assignment: The labels to sample from. Only `gt_index` is updated.
        key: The PRNG key.
        sample_count: The maximum number of anchors to keep.
        positive_fraction: The maximum fraction of `sample_count` that is positive.
    """
    gt_index = assignment.gt_index
    anchor_count = len(gt_index)
    random_priority = jax.random.uniform(key, gt_index.shape, minval=1e-6)

    def sample_subset(mask: Array, max_count: Array | int) -> Array:
        masked_priority = jnp.where(mask, random_priority, 0)
        priority, index = jax.lax.top_k(masked_priority, min(sample_count, anchor_count))
        is_sampled = (priority > 0) & (jnp.arange(len(priority)) < max_count)
        return jnp.zeros(anchor_count, bool).at[index].set(is_sampled)

    positive_mask = sample_subset(assignment.foreground, int(sample_count * positive_fraction))
    negative_mask = sample_subset(gt_index == BACKGROUND, sample_count - positive_mask.sum())
    return assignment._replace(gt_index=jnp.where(positive_mask | negative_mask, gt_index, IGNORED))
