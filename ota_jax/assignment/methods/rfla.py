"""RFLA: Gaussian receptive field based label assignment (Xu et al., 2022, arXiv:2208.08738)."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ota_jax.assignment.base import Assigner, replace_boxes_with_anchors
from ota_jax.assignment.candidates import build_pairs_from_windows, get_window_indices
from ota_jax.assignment.pairs import PairMask, Pairs
from ota_jax.assignment.results import build_assignment_from_labels
from ota_jax.assignment.structures import BACKGROUND, IGNORED, Assignment, Scene
from ota_jax.errors import require, require_positive, validate_choices
from ota_jax.geometry import boxes
from ota_jax.geometry.anchors import Anchors
from ota_jax.solvers.top_k import find_smallest

RESNET_RECEPTIVE_FIELDS = {4: 35, 8: 91, 16: 267, 32: 427, 64: 555, 128: 811}
"""The side in pixels of ResNet-50-FPN's theoretical receptive field at each stride."""
SIDE_EPSILON = 1e-6
"""The constant that is added to the sides of a ground truth, which are divisors."""


@dataclass(frozen=True, kw_only=True)
class RFLA(Assigner):
    """Selects the anchors whose receptive field is nearest the ground truth, both as Gaussians.

    No overlap is required, so a tiny object gets positives too. A second stage with smaller fields
    adds anchors that the first left unassigned. In each stage, anchors that tie with the k-th are
    also selected, and an ambiguous anchor goes to the highest slot.
    """

    k: int = 3
    """The number of anchors that each ground truth selects in the first stage."""
    second_k: int = 1
    """The number of anchors that each ground truth selects in the second stage."""
    decay: float = 0.9
    """The ratio of the second stage's receptive fields to the first's."""
    distance: Literal["kl", "wasserstein"] = "kl"
    """KL(field ‖ ground truth), or the squared 2-Wasserstein distance. The score is
    1 / (1 + distance)."""
    fraction: float = 0.5
    """The ratio of the effective receptive field to the theoretical one."""
    receptive_fields: tuple[float, ...] | None = None
    """The side in pixels of each level's theoretical receptive field. None selects ResNet-50-FPN's,
    by stride. A cell's anchors keep their aspect ratios and their sizes relative to the first."""
    ignore_threshold: float | None = 0.8
    """The second-stage score from which an unassigned anchor is ignored. None ignores no anchor,
    like the authors' FCOS head."""

    def __post_init__(self) -> None:
        validate_choices(self)
        for name in ("k", "second_k", "decay", "fraction", "ignore_threshold"):
            require_positive(self, name)
        require(
            all(side > 0 for side in self.receptive_fields or ()),
            f"receptive_fields must be above 0, got {self.receptive_fields}.",
        )

    @property
    def needs_grid(self) -> bool:
        return True

    def assign(self, scene: Scene) -> Assignment:
        first_sizes = self._compute_field_sizes(scene.anchors)
        second_sizes = [self.decay * sizes for sizes in first_sizes]
        first, first_mask = self._select_top_k(scene, first_sizes, self.k)
        second, second_mask = self._select_top_k(scene, second_sizes, self.second_k)
        first_gt_index = -first.anchor_min(-first.gt, first_mask, -BACKGROUND)
        second_mask &= second.gather(first_gt_index) == BACKGROUND
        second_gt_index = -second.anchor_min(-second.gt, second_mask, -BACKGROUND)
        gt_index = jnp.maximum(first_gt_index, second_gt_index)
        if self.ignore_threshold is not None:
            is_near = self._compute_max_score(scene, second_sizes) >= self.ignore_threshold
            gt_index = jnp.where((gt_index == BACKGROUND) & is_near, IGNORED, gt_index)
        one = jnp.int32(1)
        ambiguous = first.anchor_sum(one, first_mask) + second.anchor_sum(one, second_mask) > 1
        k = first_mask.sum(axis=1, dtype=jnp.int32) + second_mask.sum(axis=1, dtype=jnp.int32)
        return build_assignment_from_labels(
            replace_boxes_with_anchors(scene), gt_index, ambiguous=ambiguous, k=k
        )

    def _compute_field_sizes(self, anchors: Anchors) -> list[Float[Array, "anchors_per_cell 2"]]:
        """Return the (width, height) of the effective receptive fields in a cell of each level."""
        sides = self.receptive_fields
        if sides is None:
            sides = [_get_resnet_receptive_field(level.stride) for level in anchors.levels]
        require(
            len(sides) == len(anchors.levels),
            f"receptive_fields must have one value for each of the {len(anchors.levels)} levels, "
            f"got {sides}.",
        )
        field_sizes = []
        for level, side in zip(anchors.levels, sides, strict=True):
            cell_boxes = anchors.boxes[level.start : level.start + level.anchors_per_cell]
            sizes = cell_boxes[:, 2:] - cell_boxes[:, :2]
            field_sizes.append(sizes / jnp.sqrt(sizes[0].prod()) * (self.fraction * side))
        return field_sizes

    def _compute_distance(self, gt_boxes: Array, x: Array, y: Array, field_sizes: Array) -> Array:
        """Compute the distance of the fields centered at (x, y). The leading axes broadcast."""
        x1, y1, x2, y2 = boxes.unstack_corners(gt_boxes)
        squared_x, squared_y = ((x1 + x2) / 2 - x) ** 2, ((y1 + y2) / 2 - y) ** 2
        gt_width, gt_height = x2 - x1 + SIDE_EPSILON, y2 - y1 + SIDE_EPSILON
        width, height = field_sizes[..., 0], field_sizes[..., 1]
        if self.distance == "wasserstein":
            return squared_x + squared_y + ((gt_width - width) ** 2 + (gt_height - height) ** 2) / 4
        # The order of the sum is the authors', because its rounding decides which scores tie.
        total = width**2 / gt_width**2 + height**2 / gt_height**2
        total = total + 4 * squared_x / gt_width**2 + 4 * squared_y / gt_height**2
        total = total + jnp.log(gt_width**2 / width**2) + jnp.log(gt_height**2 / height**2)
        return (total - 2) / 2

    def _select_top_k(
        self, scene: Scene, field_sizes: list[Array], k: int
    ) -> tuple[Pairs, PairMask]:
        """Return the candidate pairs, and those that score at least their ground truth's k-th."""
        # The distance increases with the offset on each axis, and at most two cells of an axis have
        # equal offsets. So k anchors score higher than any outside the nearest k + 1 cells.
        windows = [get_window_indices(scene, level, k + 1, k + 1) for level in scene.anchors.levels]
        pairs = build_pairs_from_windows(scene, windows)
        window_sizes = [
            jnp.tile(sizes, (window.shape[1] // len(sizes), 1))
            for sizes, window in zip(field_sizes, windows, strict=True)
        ]
        x, y = pairs.points[..., 0], pairs.points[..., 1]
        distance = self._compute_distance(pairs.gt_boxes, x, y, jnp.concatenate(window_sizes))
        # Without the barrier, the comparison could see differently rounded copies of the cost.
        cost = jax.lax.optimization_barrier(-1 / (1 + distance))
        top_cost, _ = find_smallest(cost, k)
        return pairs, pairs.allowed & (cost <= top_cost[:, -1:])

    def _compute_max_score(
        self, scene: Scene, field_sizes: list[Array]
    ) -> Float[Array, " anchors"]:
        """Compute each anchor's highest score over the ground truths."""
        gt_boxes = scene.targets.boxes[:, None, None, None]
        valid = scene.targets.valid[:, None, None, None]
        min_distances = []
        for level, sizes in zip(scene.anchors.levels, field_sizes, strict=True):
            # With rows and columns on separate axes, the work per pair is only additions.
            x = (jnp.arange(level.columns) + scene.anchors.offset) * level.stride
            y = (jnp.arange(level.rows)[:, None] + scene.anchors.offset) * level.stride
            distance = self._compute_distance(gt_boxes, x, y, sizes[:, None, None])
            min_distance = jnp.where(valid, distance, jnp.inf).min(axis=0)
            min_distances.append(min_distance.transpose(1, 2, 0).ravel())
        return 1 / (1 + jnp.concatenate(min_distances))


def _get_resnet_receptive_field(stride: float) -> float:
    """Interpolate `RESNET_RECEPTIVE_FIELDS`. Outside its range, the ratio to `stride` is constant."""
    strides, sides = np.array(list(RESNET_RECEPTIVE_FIELDS.items()), float).T
    return float(
        np.interp(stride, strides, sides) * stride / np.clip(stride, strides[0], strides[-1])
    )
