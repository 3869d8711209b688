"""YOLOv7's lead-guided assignment (Wang et al., 2022, arXiv:2207.02696)."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from ota_jax.assignment.base import Assigner
from ota_jax.assignment.candidates import build_pairs_from_windows, is_center_in_image
from ota_jax.assignment.costs import Cost
from ota_jax.assignment.methods.simota import SimOTA, resolve_conflicts_as_yolox
from ota_jax.assignment.pairs import Pairs
from ota_jax.assignment.structures import Assignment, Scene
from ota_jax.geometry import boxes
from ota_jax.geometry.anchors import Level
from ota_jax.solvers.top_k import DynamicK, FixedK, find_smallest
from ota_jax.solvers.transport.base import SoftLabels


@dataclass(frozen=True, kw_only=True)
class YOLOv7(Assigner):
    """Proposes anchors of similar size around each ground-truth center, then runs SimOTA on them.

    As in the authors' code, proposals are not deduplicated, so `shares` can repeat an anchor.
    """

    reach: float = 0.5
    """The distance from the center, in cells, within which a neighboring cell is proposed."""
    ratio: float = 4.0
    """The upper bound of the width and height ratios between an anchor and its ground truth."""
    cost: Cost = SimOTA.cost
    """The matching cost of each pair."""
    k: DynamicK | FixedK = DynamicK(20)
    """Determines the number of proposals that each ground truth selects."""

    @property
    def needs_grid(self) -> bool:
        return True

    @property
    def has_soft_labels(self) -> bool:
        return True

    def for_auxiliary_head(self) -> Self:
        return self.replace(reach=2 * self.reach)

    def assign(self, scene: Scene) -> Assignment:
        levels = scene.anchors.levels
        level_indices, level_masks = zip(
            *(self._propose_anchors(scene, level) for level in levels), strict=True
        )
        proposal_anchors = jnp.hstack(level_indices).ravel()
        proposal_mask = jnp.hstack(level_masks).ravel()

        def gather_proposals(values: Array) -> Array:
            return values[proposal_anchors]

        proposal_scene = scene._replace(
            predictions=jax.tree.map(gather_proposals, scene.predictions),
            anchors=replace(jax.tree.map(gather_proposals, scene.anchors), levels=()),
        )
        proposal_pairs = Pairs.all(proposal_scene)
        cost = self.cost(proposal_pairs, absolute=True)
        proposal_pairs = proposal_pairs.where(proposal_mask & is_center_in_image(scene)[:, None])
        proposal_pairs, status = proposal_pairs.mask_non_finite(cost)
        k = self.k(proposal_pairs.iou, proposal_pairs.allowed) * scene.targets.valid
        proposal_assignment = resolve_conflicts_as_yolox(proposal_pairs, cost, k, self.k.max_k)

        # Map proposals back to anchors. Conflict resolution can give a ground truth more than k.
        matched_cost = jnp.where(proposal_assignment.gt_index == proposal_pairs.gt, cost, jnp.inf)
        cost, proposal_index = find_smallest(matched_cost, 2 * self.k.max_k)
        anchor_index = proposal_anchors[proposal_index]
        pairs = build_pairs_from_windows(scene, [anchor_index])
        matched_mask = jnp.isfinite(cost)
        is_duplicate = jnp.tril(anchor_index[:, :, None] == anchor_index[:, None], k=-1).any(axis=2)
        assignment = pairs.settle(matched_mask & ~is_duplicate, cost)
        is_ambiguous = proposal_assignment.ambiguous[proposal_index].astype(jnp.int32)
        has_ambiguous_proposal = pairs.anchor_sum(is_ambiguous, matched_mask) > 0
        return assignment._replace(
            k=k,
            ambiguous=assignment.ambiguous | has_ambiguous_proposal,
            status=status,
            shares=SoftLabels(pairs.anchor, matched_mask.astype(cost.dtype)),
        )

    def _propose_anchors(
        self, scene: Scene, level: Level
    ) -> tuple[Int[Array, "gt window"], Bool[Array, "gt window"]]:
        """Return the anchors in each center cell and its 4 neighbors, and the proposal mask."""
        gt_center, gt_size = jnp.split(boxes.to_cxcywh(scene.targets.boxes), 2, axis=1)
        grid_size = jnp.array([level.columns, level.rows])
        grid_center = gt_center / level.stride + 0.5 - scene.anchors.offset
        edge_distance = jnp.hstack([grid_center, grid_size - grid_center])
        neighbor_mask = (edge_distance % 1 < self.reach) & (edge_distance > 1)
        # The center cell comes first, and is always proposed.
        cell_mask = jnp.pad(neighbor_mask, ((0, 0), (1, 0)), constant_values=True)
        offsets = self.reach * jnp.array([[0, 0], [-1, 0], [0, -1], [1, 0], [0, 1]])
        cells = jnp.clip((grid_center[:, None] + offsets).astype(jnp.int32), 0, grid_size - 1)
        column, row = cells.T.swapaxes(1, 2)
        first_anchor = level.start + (row * level.columns + column) * level.anchors_per_cell

        cell_anchor_boxes = scene.anchors.boxes[level.start : level.start + level.anchors_per_cell]
        anchor_size = boxes.to_cxcywh(cell_anchor_boxes)[:, 2:]
        size_ratio = jnp.maximum(gt_size[:, None] / anchor_size, anchor_size / gt_size[:, None])
        shape_mask = size_ratio.max(axis=2) < self.ratio
        shape_mask &= (scene.targets.valid & is_center_in_image(scene))[:, None]

        anchor_index = first_anchor[..., None] + jnp.arange(level.anchors_per_cell)
        proposal_mask = cell_mask[..., None] & shape_mask[:, None]
        slot_count = len(grid_center)
        return anchor_index.reshape(slot_count, -1), proposal_mask.reshape(slot_count, -1)
