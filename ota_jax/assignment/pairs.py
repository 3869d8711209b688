"""Pairs of a ground truth and an anchor, stored as a window of anchors per ground truth."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, PyTree

from ota_jax.assignment.extras import Shape, lookup_extra, promote_floating, resolve_unknown_shape
from ota_jax.assignment.results import assemble_assignment
from ota_jax.assignment.structures import BACKGROUND, Assignment, Scene, Targets
from ota_jax.core.dtypes import promote_to_float32
from ota_jax.core.status import Status
from ota_jax.errors import require
from ota_jax.geometry import boxes
from ota_jax.solvers.transport.problem import (
    compute_column_minima,
    compute_column_sums,
    gather_columns,
)

if TYPE_CHECKING:
    from ota_jax.assignment.geometries import Geometry

type PairMask = Bool[Array, "gt window"]
type PairValues = Float[Array, "gt window"]

CHUNKING_THRESHOLD = 20_000_000
"""The number of intermediate values from which `Pairs.map_in_chunks` splits its input."""
CHUNK_SIZE = 50
"""The number of ground truths per chunk."""
MAX_PAIRS = 2_000_000_000


@dataclass(frozen=True)
class Pairs:
    """The pairs that an assigner considers. Per-pair arrays broadcast to `[gt, window]`."""

    scene: Scene
    """The predictions, targets and anchors that the pairs index."""
    allowed: PairMask
    """True for pairs that may match. Padding rows are False."""
    index: Int[Array, "gt window"] | None = None
    """The anchor index of each pair, unique within a row. None if each window is all anchors."""
    penalty: PairValues | None = None
    """The additional cost of pairs outside a soft prior."""
    geometry: "Geometry | None" = None
    """Defines `iou` and `margin`. None selects axis-aligned boxes."""

    @classmethod
    def all(cls, scene: Scene) -> Self:
        """Pair every ground truth with every anchor.

        Args:
            scene: The inputs, with slots * anchors <= `MAX_PAIRS`.
        """
        slot_count = len(scene.targets.valid)
        anchor_count = len(scene.anchors)
        require(
            slot_count * anchor_count <= MAX_PAIRS,
            f"This method pairs each of {slot_count:,} slots with {anchor_count:,} anchors, and the "
            f"limit is {MAX_PAIRS:,} pairs. Reduce slots, or use a method with center sampling.",
        )
        allowed = jnp.broadcast_to(scene.targets.valid[:, None], (slot_count, anchor_count))
        return cls(scene, allowed)

    def where(self, condition: PairMask) -> Self:
        """Restrict the allowed pairs.

        Args:
            condition: False for pairs to exclude.
        """
        return replace(self, allowed=self.allowed & condition)

    def with_geometry(self, geometry: "Geometry | None") -> Self:
        """Return the same pairs with another geometry.

        Args:
            geometry: Defines `iou` and `margin`. None keeps the current geometry.
        """
        return self if geometry is None else replace(self, geometry=geometry)

    def map_in_chunks(self, function: Callable[["Pairs"], Array], values_per_gt: int) -> Array:
        """Return `function(self)`, in chunks of ground truths if that is needed to bound memory.

        Args:
            function: Computes each row of its result from one ground truth's pairs.
            values_per_gt: The number of intermediate values that `function` creates per row.
        """
        if len(self.allowed) * values_per_gt < CHUNKING_THRESHOLD:
            return function(self)

        def map_row(row: tuple[Targets, Array, Array | None]) -> Array:
            targets, allowed, index = jax.tree.map(lambda values: values[None], row)
            targets = targets._replace(image_size=self.scene.targets.image_size)
            scene = self.scene._replace(targets=targets)
            return function(Pairs(scene, allowed, index, geometry=self.geometry))[0]

        # `image_size` has no `gt` axis to map over.
        # pyrefly: ignore[bad-argument-type]
        per_object_targets = self.scene.targets._replace(image_size=None)
        rows = (per_object_targets, self.allowed, self.index)
        return jax.lax.map(map_row, rows, batch_size=CHUNK_SIZE)

    # Gathers from anchors and ground truths to pairs.

    def gather(self, values: Array) -> Array:
        """Gather each pair's entry, in a shape that broadcasts to `[gt, window, ...]`.

        Args:
            values: An array whose leading axis is `anchors`.
        """
        return gather_columns(values, self.index)

    def map_anchors(self, function: Callable[..., Array], *arrays: Array | None) -> PairValues:
        """Return `gather(function(*arrays))`, evaluated on pairs or anchors, whichever are fewer.

        Args:
            function: Computes one value per anchor, for any leading axes.
            *arrays: Per-anchor arguments of `function`. None is passed through.
        """
        if self.index is None or self.index.size >= len(self.scene.anchors):
            return self.gather(function(*arrays))
        return function(*jax.tree.map(self.gather, arrays))

    @property
    def anchor(self) -> Int[Array, "gt window"]:
        """The anchor index of each pair."""
        index = jnp.arange(len(self.scene.anchors)) if self.index is None else self.index
        return jnp.broadcast_to(index, self.allowed.shape)

    @property
    def gt(self) -> Int[Array, "gt window"]:
        """The ground-truth index of each pair."""
        return jax.lax.broadcasted_iota(jnp.int32, self.allowed.shape, 0)

    @property
    def gt_boxes(self) -> Float[Array, "gt 1 4"]:
        """The ground-truth box of each pair."""
        return self.scene.targets.boxes[:, None]

    @cached_property
    def boxes(self) -> Float[Array, "#gt window 4"]:
        """The predicted box of each pair."""
        corners = self.gather(self.scene.predictions.boxes)
        return store_by_coordinate(corners) if self.index is None else promote_to_float32(corners)

    def _materialize[T](self, values: T) -> T:
        """Keep indexing out of the loop over all pairs, which a CPU would then not vectorize."""
        return jax.lax.optimization_barrier(values) if self.index is None else values

    @property
    def gt_extras(self) -> PyTree:
        """`Targets.extras`, with each array in shape `[gt, 1, ...]`."""
        return jax.tree.map(self._expand_gt_extra, self.scene.targets.extras)

    @property
    def predicted_extras(self) -> PyTree:
        """`Predictions.extras`, with each array in a shape that broadcasts to `[gt, window, ...]`."""
        return jax.tree.map(self._gather_extra, self.scene.predictions.extras)

    def get_gt_extra(self, key: str, *shapes: Shape) -> Array:
        """Return one array of `gt_extras`. Half precision is promoted to float32.

        Args:
            key: Its key or field name in `Targets.extras`.
            *shapes: The accepted shapes of one object's entry. Defaults to any shape.

        Raises:
            InputError: If the key is missing or the shape is not accepted.
        """
        extras = self.scene.targets.extras
        return self._expand_gt_extra(lookup_extra(extras, "targets.extras", key, shapes))

    def get_predicted_extra(self, key: str, *shapes: Shape) -> Array:
        """Return one array of `predicted_extras`. Half precision is promoted to float32.

        Args:
            key: Its key or field name in `Predictions.extras`.
            *shapes: The accepted shapes of one anchor's entry. Defaults to any shape.

        Raises:
            InputError: If the key is missing or the shape is not accepted.
        """
        extras = self.scene.predictions.extras
        return self._gather_extra(lookup_extra(extras, "predictions.extras", key, shapes))

    def _expand_gt_extra(self, values: Array) -> Array:
        return promote_floating(resolve_unknown_shape(values))[:, None]

    def _gather_extra(self, values: Array) -> Array:
        return promote_floating(self.gather(jnp.asarray(values)))

    @cached_property
    def points(self) -> Float[Array, "#gt window 2"]:
        """The anchor point of each pair."""
        return self.gather(self.scene.anchors.points)

    @cached_property
    def logits(self) -> PairValues:
        """The predicted logit of the ground-truth class.

        It is NaN for an out-of-range label, which `Assignment.status` then reports.
        """
        class_logits = self.scene.predictions.class_logits
        if self.index is None:
            return promote_to_float32(self._select_classes(class_logits, axis=1))
        labels = self.scene.targets.labels
        return promote_to_float32(class_logits.at[self.index, labels[:, None]].get(mode="fill"))

    def _select_classes(self, values: Array, axis: int) -> PairValues:
        """Return each ground truth's entries of a matrix that has its classes on `axis`."""
        labels = self.scene.targets.labels
        is_in_range = (labels >= 0) & (labels < values.shape[axis])
        selected = self._materialize(jnp.take(values, labels, axis=axis, mode="clip"))
        return jnp.moveaxis(selected, axis, 0) + jnp.where(is_in_range, 0, jnp.nan)[:, None]

    def map_logits(self, function: Callable[[Array], Array]) -> PairValues:
        """Return `function(self.logits)`, evaluated per ground truth or per class, whichever are fewer.

        Args:
            function: An elementwise function. It may use arrays from `gather`.
        """
        class_logits = self.scene.predictions.class_logits
        if self.index is not None or len(self.allowed) <= class_logits.shape[1]:
            return function(self.logits)
        values = function(self._materialize(promote_to_float32(class_logits.T)))
        return self._select_classes(self._materialize(values), axis=0)

    @cached_property
    def iou(self) -> PairValues:
        """The IoU of the predicted box with the ground-truth box, or the geometry's overlap."""
        if self.geometry is not None:
            return jnp.broadcast_to(self.geometry.compute_overlap(self), self.allowed.shape)
        return boxes.iou(self.gt_boxes, self.boxes)

    @cached_property
    def margin(self) -> PairValues:
        """The distance in pixels from the anchor point to the object's boundary, positive inside."""
        if self.geometry is not None:
            return jnp.broadcast_to(self.geometry.compute_margin(self), self.allowed.shape)
        return boxes.compute_boundary_distance(self.points, self.gt_boxes)

    # Reductions from pairs to anchors.

    def anchor_min(self, values: Array, mask: PairMask, fill_value: ArrayLike) -> Array:
        """Compute the minimum over each anchor's pairs.

        Args:
            values: One value per pair.
            mask: The pairs to include.
            fill_value: An upper bound of `values`, returned for anchors with no included pair.
        """
        values = jnp.where(mask, values, fill_value)
        return compute_column_minima(values, self.index, len(self.scene.anchors), fill_value)

    def anchor_sum(self, values: Array, mask: PairMask) -> Array:
        """Compute the sum over each anchor's pairs.

        Args:
            values: One value per pair.
            mask: The pairs to include.
        """
        return compute_column_sums(jnp.where(mask, values, 0), self.index, len(self.scene.anchors))

    @property
    def candidate_anchor_mask(self) -> Bool[Array, " anchors"]:
        """True for anchors that are in at least one allowed pair."""
        if self.index is None:
            # A CPU vectorizes this reduction only for floats.
            return jnp.where(self.allowed, 1.0, 0.0).max(axis=0, initial=0) > 0
        return jnp.zeros(len(self.scene.anchors), bool).at[self.index].max(self.allowed)

    def select_first_gt(self, mask: PairMask) -> PairMask:
        """Select the pair with the lowest ground-truth index at each anchor.

        Args:
            mask: The pairs to select from.
        """
        return mask & (self.gt == self.gather(self.anchor_min(self.gt, mask, len(mask))))

    def select_min_cost(self, cost: PairValues, mask: PairMask) -> PairMask:
        """Select the minimum-cost pair at each anchor.

        Args:
            cost: The cost of each pair. Ties go to the lower ground-truth index.
            mask: The pairs to select from.
        """
        # Without the barrier, XLA may compute `cost` twice with different rounding.
        cost = jax.lax.optimization_barrier(cost)
        min_cost = self.gather(self.anchor_min(cost, mask, jnp.inf))
        return self.select_first_gt(mask & (cost <= min_cost))

    def mask_non_finite(self, cost: PairValues) -> tuple[Self, Int[Array, ""]]:
        """Exclude the pairs whose cost is NaN or infinite.

        Args:
            cost: The cost of each pair.

        Returns:
            The remaining pairs, and `Status.NON_FINITE_COST` if an allowed pair was excluded.
        """
        is_finite = jnp.isfinite(cost)
        return self.where(is_finite), Status.NON_FINITE_COST.when((self.allowed & ~is_finite).any())

    def settle(self, selected_mask: PairMask, cost: PairValues) -> Assignment:
        """Assign each anchor to the minimum-cost ground truth among those that selected it.

        Args:
            selected_mask: The pairs that each ground truth selected. Only allowed pairs are used.
            cost: The cost of each pair. Ties go to the lower ground-truth index. Non-finite
                costs are excluded, and reported in `Assignment.status`.
        """
        selected, status = self.where(selected_mask).mask_non_finite(cost)
        matched_mask = self.select_min_cost(cost, selected.allowed)
        return self.build_assignment(matched_mask, selected_mask=selected.allowed)._replace(
            status=status
        )

    def build_assignment(self, matched_mask: PairMask, *, selected_mask: PairMask) -> Assignment:
        """Build an `Assignment` from a matching.

        Args:
            matched_mask: The positive pairs, with at most one per anchor.
            selected_mask: The pairs selected before conflict resolution, for `k` and `ambiguous`.
        """
        return assemble_assignment(
            self.scene,
            gt_index=self.anchor_sum(self.gt - BACKGROUND, matched_mask) + BACKGROUND,
            matched_iou=self.anchor_sum(self.iou, matched_mask & (self.iou > 0)),
            ambiguous=self.anchor_sum(jnp.int32(1), selected_mask) > 1,
            k=selected_mask.sum(axis=1, dtype=jnp.int32),
            positive_counts=matched_mask.sum(axis=1, dtype=jnp.int32),
        )


def store_by_coordinate(corners: Float[Array, "*n 4"]) -> Float[Array, "*n 4"]:
    """Return the boxes, stored as one array per coordinate, over which a CPU vectorizes the IoU.

    Args:
        corners: `xyxy` boxes. Half precision is promoted to float32.
    """
    return jnp.stack(jax.lax.optimization_barrier(boxes.unstack_corners(corners)), axis=-1)
