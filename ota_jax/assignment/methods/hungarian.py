"""Hungarian matching, as in DETR (Carion et al., 2020, arXiv:2005.12872)."""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
from jax import Array

from ota_jax.assignment.base import Assigner
from ota_jax.assignment.box_costs import GIoUCost, L1Cost
from ota_jax.assignment.candidates import AllAnchors, build_pairs_from_windows
from ota_jax.assignment.class_costs import CrossEntropyCost, FocalCost, ProbabilityCost
from ota_jax.assignment.costs import Cost
from ota_jax.assignment.geometries import Geometry
from ota_jax.assignment.head import HeadSpec
from ota_jax.assignment.structures import Assignment, Scene
from ota_jax.core.status import Status
from ota_jax.solvers.linear_assignment.solve import (
    Solver,
    linear_sum_assignment,
    solve_on_device,
    validate_solver,
)


def get_matching_cost(head: HeadSpec) -> Cost:
    """Return DETR's matching cost, with a class cost adapted to the head.

    Args:
        head: Selects the class cost: probability for a softmax, cross-entropy with objectness,
            and focal otherwise.
    """
    if head.uses_softmax:
        class_cost = ProbabilityCost(softmax=True)
    elif head.has_objectness:
        class_cost = CrossEntropyCost()
    else:
        class_cost = FocalCost(weight=2.0)
    return class_cost + L1Cost(weight=5.0) + GIoUCost(weight=2.0)


@dataclass(frozen=True, kw_only=True)
class Hungarian(Assigner):
    """The one-to-one matching of minimum total cost. The defaults are DETR's."""

    cost: Cost = get_matching_cost(HeadSpec(uses_softmax=True))
    """The matching cost of each pair."""
    solver: Solver = "auto"
    """The linear assignment solver. "auto" selects "device", even on a CPU: it skips the costs of
    padding slots, and a host callback would exclude a training step from the compilation cache."""
    geometry: Geometry | None = None
    """Defines the overlap for IoU costs and `matched_iou`. None selects axis-aligned boxes."""

    def __post_init__(self) -> None:
        validate_solver(self.solver)

    @classmethod
    def dense(cls, solver: Solver = "auto") -> Self:
        """Return the variant for heads with per-class sigmoids, which has a focal class cost.

        Args:
            solver: The linear assignment solver.
        """
        return cls(cost=get_matching_cost(HeadSpec()), solver=solver)

    @property
    def uses_softmax(self) -> bool:
        return self.cost.uses_softmax

    @property
    def one_to_one(self) -> bool:
        return True

    @property
    def requires_full_batch(self) -> bool:
        return self.solver in ("host", "kernel")

    def adapt_to(self, head: HeadSpec) -> Self:
        return self.replace(cost=get_matching_cost(head))

    def _get_min_cost_scale(self) -> Array:
        """Return the magnitude below which a cost is a cancellation, no more precise than its terms."""
        weights = jnp.array([jnp.abs(term.weight).min() for term in self.cost.terms])
        return weights.min() / 16

    def assign(self, scene: Scene) -> Assignment:
        valid = scene.targets.valid
        pairs = AllAnchors()(scene, self.geometry)
        cost = self.cost(pairs)
        if self.requires_full_batch:
            query_index = linear_sum_assignment(cost, valid, self.solver)
        else:
            query_index = solve_on_device(cost, valid, min_cost_scale=self._get_min_cost_scale())
        _, status = pairs.mask_non_finite(cost)
        status |= Status.TOO_FEW_ANCHORS.when(valid.sum() > len(scene.anchors))
        matched_mask = query_index[:, None] >= 0
        matches = build_pairs_from_windows(scene, [jnp.maximum(query_index[:, None], 0)])
        matches = matches.with_geometry(self.geometry)
        assignment = matches.build_assignment(matched_mask, selected_mask=matched_mask)
        return assignment._replace(k=valid.astype(jnp.int32), status=status)
