"""PAA: Probabilistic Anchor Assignment (Kim and Lee, 2020, arXiv:2007.08103)."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from ota_jax.assignment.base import Assigner
from ota_jax.assignment.candidates import build_pairs_from_windows
from ota_jax.assignment.class_costs import FocalCost
from ota_jax.assignment.methods.max_iou import MaxIoU
from ota_jax.assignment.structures import Assignment, Scene
from ota_jax.assignment.tiles import BOUND_SLACK, select_pairs
from ota_jax.core.dtypes import promote_to_float32
from ota_jax.core.status import Status
from ota_jax.errors import require_positive
from ota_jax.geometry import boxes
from ota_jax.solvers.gaussian_mixture import select_low_cost_component
from ota_jax.solvers.tile_search import TILE_SIZE, BoundedMatrix, TopEntries, find_largest
from ota_jax.solvers.transport.problem import gather_columns


@dataclass(frozen=True, kw_only=True)
class PAA(Assigner):
    """Fits a two-component Gaussian mixture to the losses of each ground truth's candidates.

    The candidates in the low-loss component are positive.
    """

    first: MaxIoU = MaxIoU(low=0.1, high=0.1)
    """The initial assignment, which determines the ground truth each anchor is a candidate for."""
    k: int = 9
    """The number of lowest-loss candidates per ground truth and pyramid level."""

    def __post_init__(self) -> None:
        require_positive(self, "k")

    def assign(self, scene: Scene) -> Assignment:
        initial = self.first.assign(_convert_to_inclusive_coordinates(scene))
        top = _find_candidates(scene, initial.gt_index, self.k)
        slot_count = len(scene.targets.valid)
        pairs = build_pairs_from_windows(scene, [top.columns.reshape(slot_count, -1)])
        matched_mask = jax.vmap(select_low_cost_component)(-top.values.reshape(slot_count, -1))
        return pairs.build_assignment(matched_mask, selected_mask=matched_mask)._replace(
            ambiguous=initial.ambiguous & pairs.where(matched_mask).candidate_anchor_mask,
            status=Status.NON_FINITE_COST.when(top.has_non_finite.any()),
        )


class _AnchorLosses(NamedTuple):
    """The inputs of each anchor's loss, which is its focal loss plus its GIoU loss."""

    row: Int[Array, " anchors"]
    """The index of its ground truth and level, or the number of rows for a background anchor."""
    class_logits: Float[Array, "anchors classes"]
    relative_loss: Float[Array, " anchors"]
    """The loss, minus the focal loss of labeling the anchor as background."""
    min_loss: Float[Array, " anchors"]
    """The loss without the terms of the other classes, which are non-negative."""


def _find_candidates(scene: Scene, gt_index: Int[Array, " anchors"], k: int) -> TopEntries:
    """Return the k highest negated losses for each ground truth and, within it, each level."""
    anchor_count = len(gt_index)
    level_sizes = [level.stop - level.start for level in scene.anchors.levels] or [anchor_count]
    level_index = np.arange(len(level_sizes), dtype=np.int32).repeat(level_sizes)
    row_count = len(scene.targets.valid) * len(level_sizes)
    focal = FocalCost()

    def select_row(
        losses: _AnchorLosses, row: Array | None, column: Array | None, loss: Array
    ) -> Array:
        row = jnp.arange(row_count) if row is None else row
        return jnp.where(gather_columns(losses.row, column) == row[:, None], -loss, -jnp.inf)

    def evaluate(losses: _AnchorLosses, row: Array | None, column: Array | None) -> Array:
        class_logits = promote_to_float32(gather_columns(losses.class_logits, column))
        background_loss = focal.compute_negative_loss(class_logits).sum(axis=2)
        return select_row(
            losses, row, column, background_loss + gather_columns(losses.relative_loss, column)
        )

    def bound_entries(losses: _AnchorLosses, row: Array | None, column: Array | None) -> Array:
        return select_row(losses, row, column, gather_columns(losses.min_loss, column))

    def bound_tiles(losses: _AnchorLosses) -> Array:
        shape = row_count, -(-anchor_count // TILE_SIZE)
        tile = jnp.arange(anchor_count) // TILE_SIZE
        bounds = jnp.full(shape, -jnp.inf, losses.min_loss.dtype)
        return bounds.at[losses.row, tile].max(-losses.min_loss, mode="drop")

    pairs = select_pairs(scene, jnp.maximum(gt_index, 0), jnp.arange(anchor_count)[:, None])
    box_loss = 1 - boxes.giou(pairs.boxes, pairs.gt_boxes)
    min_loss = focal.compute_positive_loss(pairs.logits) + box_loss
    losses = _AnchorLosses(
        row=jnp.where(gt_index >= 0, gt_index * len(level_sizes) + level_index, row_count),
        class_logits=scene.predictions.class_logits,
        relative_loss=(focal.measure(pairs) + box_loss)[:, 0],
        min_loss=min_loss[:, 0] / BOUND_SLACK - (BOUND_SLACK - 1),
    )
    matrix = BoundedMatrix(evaluate, bound_entries, bound_tiles, anchor_count)
    return find_largest(matrix, losses, k, floor=-math.inf)


def _convert_to_inclusive_coordinates(scene: Scene) -> Scene:
    """Convert target and anchor boxes to the convention of the authors' initial assignment."""
    return scene._replace(
        targets=scene.targets._replace(boxes=boxes.to_inclusive_coordinates(scene.targets.boxes)),
        anchors=replace(scene.anchors, boxes=boxes.to_inclusive_coordinates(scene.anchors.boxes)),
    )
