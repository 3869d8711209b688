"""Dynamic soft label assignment, from RTMDet (Lyu et al., 2022, arXiv:2212.07784)."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from ota_jax.assignment.base import Assigner
from ota_jax.assignment.box_costs import LogIoUCost
from ota_jax.assignment.candidates import AllAnchors, CenterWindow
from ota_jax.assignment.class_costs import CrossEntropyCost, QualityFocalCost
from ota_jax.assignment.costs import Cost, Sum
from ota_jax.assignment.geometries import Geometry
from ota_jax.assignment.head import HeadSpec
from ota_jax.assignment.methods.simota import resolve_conflicts_as_yolox
from ota_jax.assignment.pairs import Pairs, PairValues
from ota_jax.assignment.structures import Assignment, Scene
from ota_jax.errors import require_positive
from ota_jax.geometry import boxes
from ota_jax.solvers.top_k import DynamicK, FixedK

WINDOW_MARGIN = 2
"""The strides by which the window's radius exceeds the prior's. Beyond it the prior is at least
100, about twice the default cost of an IoU of 0."""
ROUNDING_TOLERANCE = 1e-3
"""The relative amount by which the cost bound is lowered, to allow for rounding."""


@dataclass(frozen=True, kw_only=True)
class DynamicSoftLabel(Assigner):
    """SimOTA's selection, with a soft center prior and the IoU as the class cost's target.

    An anchor inside any ground truth is a candidate of all of them. The prior adds
    10^(distance / stride - radius) to the cost. `Assignment.quality` is each positive's IoU.
    """

    radius: float = 3.0
    """The distance from the ground-truth center, in strides, at which the prior adds 1."""
    cost: Cost = QualityFocalCost() + LogIoUCost(weight=3.0, shift=1e-7, floor=0.0)
    """The matching cost of each pair, before the prior. Without a `Cost.lower_bound`, all pairs
    are evaluated, which is slower."""
    k: DynamicK | FixedK = DynamicK(13)
    """Determines the number of anchors that each ground truth selects."""
    geometry: Geometry | None = None
    """Defines the overlap and the containment test. None selects axis-aligned boxes."""

    def __post_init__(self) -> None:
        require_positive(self, "radius")

    @property
    def uses_softmax(self) -> bool:
        return self.cost.uses_softmax

    def adapt_to(self, head: HeadSpec) -> Self:
        """Use SimOTA's class cost, which includes objectness, on a head such as YOLOX's.

        Args:
            head: The properties of the detection head.
        """
        if not head.has_objectness:
            return self
        return self.replace(cost=_replace_class_cost(self.cost))

    def assign(self, scene: Scene) -> Assignment:
        is_candidate = AllAnchors(margin=0.0)(scene, self.geometry).candidate_anchor_mask
        all_pairs = Pairs.all(scene).with_geometry(self.geometry)
        # A prediction can overlap a ground truth at any distance, so k needs all pairs.
        k = all_pairs.map_in_chunks(
            lambda chunk: self.k(chunk.iou, is_candidate), len(is_candidate)
        )
        k = k * scene.targets.valid

        def assign_all_pairs() -> Assignment:
            return self._match(all_pairs.where(is_candidate), k)[0]

        def assign_windows() -> Assignment:
            pairs = CenterWindow(radius=self.radius + WINDOW_MARGIN)(scene, self.geometry)
            assignment, cost = self._match(pairs.where(pairs.gather(is_candidate)), k)
            is_exact = self._are_windows_sufficient(cost, k, is_candidate)
            return jax.lax.cond(is_exact, lambda: assignment, assign_all_pairs)

        if scene.anchors.levels:
            # An accelerator vectorizes over the batch, where `cond` would run both branches.
            assignment = jax.lax.platform_dependent(cpu=assign_windows, default=assign_all_pairs)
        else:
            assignment = assign_all_pairs()
        return assignment._replace(quality=assignment.matched_iou)

    def _match(self, pairs: Pairs, k: Int[Array, " gt"]) -> tuple[Assignment, PairValues]:
        """Return the assignment, and the cost of each pair, which is inf if it is not allowed."""
        cost = self.cost(pairs, absolute=True)
        pairs, status = pairs.mask_non_finite(cost)
        center = boxes.centers(pairs.gt_boxes)
        offset_x, offset_y = (pairs.points[..., axis] - center[..., axis] for axis in range(2))
        distance = jnp.sqrt(offset_x**2 + offset_y**2) / pairs.gather(pairs.scene.anchors.strides)
        cost = cost + jnp.exp((distance - self.radius) * jnp.log(10.0))
        # The prior overflows about 38 strides beyond `radius`, which is not an error.
        cost = jnp.where(pairs.allowed & jnp.isfinite(cost), cost, jnp.inf)
        cost = jax.lax.optimization_barrier(cost)
        pairs = replace(pairs, allowed=cost < jnp.inf)
        assignment = resolve_conflicts_as_yolox(pairs, cost, k, self.k.max_k)
        return assignment._replace(status=status), cost

    def _are_windows_sufficient(
        self, cost: PairValues, k: Int[Array, " gt"], is_candidate: Bool[Array, " anchors"]
    ) -> Bool[Array, ""]:
        """Return whether each window has k pairs that cost less than any pair outside a window.

        No pair outside the windows can then be selected, or have the minimum cost at an ambiguous
        anchor, so the labels are those of all pairs.
        """
        min_prior = 10.0**WINDOW_MARGIN * (1 - ROUNDING_TOLERANCE)
        bound = self.cost.compute_weighted_lower_bound() + min_prior
        return ((cost < bound).sum(axis=1) >= k).all() | ~is_candidate.any()


def _replace_class_cost(cost: Cost) -> Cost:
    """Replace each `QualityFocalCost` in `cost` with a `CrossEntropyCost` of the same weight."""
    if isinstance(cost, Sum):
        return cost.replace(parts=tuple(map(_replace_class_cost, cost.parts)))
    return CrossEntropyCost(weight=cost.weight) if isinstance(cost, QualityFocalCost) else cost
