"""OTA: Optimal Transport Assignment (Ge et al., 2021, arXiv:2103.14259)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ota_jax.assignment.base import Assigner
from ota_jax.assignment.box_costs import LogIoUCost
from ota_jax.assignment.candidates import AllAnchors, CenterWindow, Prior
from ota_jax.assignment.class_costs import FocalCost
from ota_jax.assignment.costs import Cost
from ota_jax.assignment.geometries import Geometry
from ota_jax.assignment.head import HeadSpec
from ota_jax.assignment.methods.hungarian import Hungarian, get_matching_cost
from ota_jax.assignment.methods.simota import SimOTA
from ota_jax.assignment.pairs import Pairs, PairValues
from ota_jax.assignment.scene import make_scene
from ota_jax.assignment.structures import Assignment, Predictions, Scene, Targets
from ota_jax.core.status import Status
from ota_jax.geometry import boxes
from ota_jax.geometry.anchors import Anchors
from ota_jax.solvers.top_k import DynamicK, FixedK
from ota_jax.solvers.transport.base import Plan, Transport
from ota_jax.solvers.transport.entropic_problem import build_entropic_problem
from ota_jax.solvers.transport.problem import TransportProblem, build_identity_columns
from ota_jax.solvers.transport.sinkhorn import Sinkhorn
from ota_jax.solvers.transport.solve import TransportFeatures, solve_transport

if TYPE_CHECKING:
    from ott.problems.linear.linear_problem import LinearProblem

MIN_BACKGROUND_SCALE = 1e-3
"""The lower bound of the divisor that normalizes the plan's background row."""
MIN_MATCHED_MASS = 0.01
"""With soft labels, a ground truth with less total mass is reported as unmatched."""


class _AssignmentProblem(NamedTuple):
    """A transport problem, and the values that are needed to decode its plan."""

    pairs: Pairs
    cost: PairValues
    supply: Float[Array, " gt"]
    k: Int[Array, " gt"]
    status: Int[Array, ""]


@dataclass(frozen=True, kw_only=True)
class OTA(Assigner):
    """Label assignment as optimal transport from the ground truths and the background to anchors.

    Each ground truth supplies k labels, the background supplies the rest, and each anchor demands
    one. The defaults are those of the authors' code.
    """

    prior: Prior | None = CenterWindow(radius=2.5, margin=0.01, rescue=True)
    """Selects the candidate anchors of each ground truth. None selects all anchors."""
    cost: Cost = FocalCost() + LogIoUCost(weight=1.5)
    """The cost of each candidate pair, relative to assigning the anchor to the background."""
    k: DynamicK | FixedK = DynamicK(20)
    """The rule for the number of positive labels that each ground truth supplies."""
    solver: Transport = Sinkhorn()
    """The optimal transport solver."""
    geometry: Geometry | None = None
    """Defines the overlap and the prior's containment test. None selects axis-aligned boxes."""

    @property
    def uses_softmax(self) -> bool:
        return self.cost.uses_softmax

    def adapt_to(self, head: HeadSpec) -> Self:
        """Use SimOTA's prior, cost and k on a head that predicts objectness, such as YOLOX's.

        SimOTA's cost includes objectness. Its prior admits anchor points outside the box, which
        small objects need to get several positives.

        Args:
            head: The properties of the detection head.
        """
        if not head.has_objectness:
            return self
        k = SimOTA.k if isinstance(self.k, DynamicK) else self.k
        return self.replace(prior=SimOTA.prior, cost=SimOTA.cost, k=k)

    @jax.jit
    def plan(
        self, predictions: Predictions, targets: Targets, anchors: Anchors | None = None
    ) -> Plan:
        """Return the transport plan of one image. It is differentiable, with k held constant.

        Args:
            predictions: The boxes and logits of each anchor or query.
            targets: The padded ground truth.
            anchors: The anchors of `predictions`. None for a query-based head.
        """
        return self._solve(self._build_problem(make_scene(predictions, targets, anchors)))

    def problem(
        self, predictions: Predictions, targets: Targets, anchors: Anchors | None = None
    ) -> "LinearProblem":
        """Return the balanced problem as an ott-jax `LinearProblem`. The last row is the background.

        Args:
            predictions: The boxes and logits of each anchor or query.
            targets: The padded ground truth.
            anchors: The anchors of `predictions`. None for a query-based head.
        """
        scene = make_scene(predictions, targets, anchors)
        pairs, cost, supply, _, _ = self._build_problem(scene)
        problem = TransportProblem(
            cost=cost,
            allowed=pairs.allowed,
            column_index=pairs.index,
            column_count=len(scene.anchors),
            supply=supply,
        )
        epsilon = getattr(self.solver, "epsilon", Sinkhorn.epsilon)
        return build_entropic_problem(
            problem, build_identity_columns(problem), epsilon
        ).to_linear_problem()

    def assign(self, scene: Scene) -> Assignment:
        problem = self._build_problem(scene)
        plan = self._solve(problem)
        return self._decode_plan(problem.pairs, plan)._replace(k=problem.k, status=plan.status)

    def _solve(self, problem: _AssignmentProblem) -> Plan:
        pairs = problem.pairs
        plan = solve_transport(
            problem.cost,
            problem.supply,
            self.solver,
            mask=pairs.allowed,
            index=pairs.index,
            column_count=len(pairs.scene.anchors),
            features=_get_centers(pairs.scene) if self.solver.requires_features else None,
            check=False,  # In a crowd, objects routinely request more anchors than they can reach.
        )
        return plan._replace(status=plan.status | problem.status)

    def _build_problem(self, scene: Scene) -> _AssignmentProblem:
        anchor_count = len(scene.anchors)
        pairs = (self.prior or AllAnchors())(scene, self.geometry)
        cost = self.cost(pairs)
        pairs, status = pairs.mask_non_finite(cost)
        inside_prior = pairs.allowed
        if pairs.penalty is not None:
            inside_prior = inside_prior & (pairs.penalty == 0)
        requested_k = self.k(jax.lax.stop_gradient(pairs.iou), inside_prior)
        requested_k = jnp.minimum(requested_k, pairs.allowed.sum(axis=1, dtype=jnp.int32))

        # If sum(k) > anchor_count, scale k by anchor_count / sum(k) so that the background supply
        # is non-negative. Rounding k up to 1 can exceed the limit again, so the supply is rescaled.
        supply_scale = _compute_supply_scale(requested_k, anchor_count)
        k = jnp.maximum(requested_k * supply_scale, requested_k > 0).astype(jnp.int32)
        status |= Status.TOO_FEW_ANCHORS.when(supply_scale < 1)
        supply = k * _compute_supply_scale(k, anchor_count)
        return _AssignmentProblem(pairs, cost, supply, k, status)

    def _decode_plan(self, pairs: Pairs, plan: Plan) -> Assignment:
        # As in the authors' code, normalize each row of the plan to a maximum of 1 before the argmax.
        foreground = plan.mass / plan.mass.max(axis=1, keepdims=True)
        background_scale = jnp.maximum(plan.background.max(), MIN_BACKGROUND_SCALE)
        background = pairs.gather(plan.background) / background_scale
        selected = (plan.mass > 0) & (foreground >= background)
        assignment = pairs.build_assignment(
            pairs.select_min_cost(-foreground, selected), selected_mask=selected
        )
        return assignment._replace(marginal_error=plan.marginal_error)


def _compute_supply_scale(k: Int[Array, " gt"], anchor_count: int) -> Float[Array, ""]:
    """Return the largest scale <= 1 for which scale * sum(k) <= anchor_count."""
    return jnp.minimum(anchor_count / k.sum(), 1)


def _get_centers(scene: Scene) -> TransportFeatures:
    """Return the centers of the ground-truth and the predicted boxes."""
    return TransportFeatures(
        rows=boxes.centers(scene.targets.boxes),
        columns=boxes.centers(scene.predictions.boxes),
        length_scale=jnp.sqrt(scene.targets.image_size.prod()),
    )


@dataclass(frozen=True, kw_only=True)
class SoftOTA(OTA):
    """OTA with soft labels: the losses weight each pair by its mass in the transport plan."""

    differentiable: bool = False
    """Whether the loss's gradient passes through the plan, to the predictions and to the settings
    of the cost and the solver. k stays constant."""

    @property
    def has_label_gradient(self) -> bool:
        return self.differentiable

    @property
    def has_soft_labels(self) -> bool:
        return True

    def _decode_plan(self, pairs: Pairs, plan: Plan) -> Assignment:
        unmatched = pairs.scene.targets.valid & (plan.mass.sum(axis=1) < MIN_MATCHED_MASS)
        return super()._decode_plan(pairs, plan)._replace(shares=plan.shares, unmatched=unmatched)


@dataclass(frozen=True, kw_only=True)
class SinkhornMatcher(SoftOTA):
    """Soft Hungarian matching: each ground truth distributes one unit of mass over all queries."""

    prior: Prior | None = None
    """Selects the candidate anchors of each ground truth. None selects all anchors or queries."""
    cost: Cost = Hungarian.cost
    """The cost of each candidate pair. The default is DETR's matching cost."""
    k: DynamicK | FixedK = FixedK(1)
    """The rule for the mass that each ground truth supplies."""
    solver: Transport = Sinkhorn(epsilon=0.05)
    """The optimal transport solver."""

    @classmethod
    def dense(cls) -> Self:
        """Return the variant for dense heads with per-class sigmoids, with OTA's prior."""
        return cls(prior=OTA.prior, cost=Hungarian.dense().cost)

    @property
    def one_to_one(self) -> bool:
        # A dense head splits the unit of mass among neighboring anchors, so it still needs NMS.
        return self.uses_softmax

    def is_one_to_one_on(self, head: HeadSpec) -> bool:
        return self.one_to_one or not head.has_grid

    def adapt_to(self, head: HeadSpec) -> Self:
        adapted = super().adapt_to(head).replace(cost=get_matching_cost(head))
        return adapted if head.has_grid else adapted.replace(prior=None)
