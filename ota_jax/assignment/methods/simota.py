"""SimOTA: YOLOX's top-k approximation of OTA (Ge et al., 2021, arXiv:2107.08430)."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from ota_jax.assignment.base import Assigner
from ota_jax.assignment.box_costs import LogIoUCost
from ota_jax.assignment.candidates import AllAnchors, CenterWindow, Prior, build_pairs_from_windows
from ota_jax.assignment.class_costs import CrossEntropyCost
from ota_jax.assignment.costs import Cost
from ota_jax.assignment.geometries import Geometry
from ota_jax.assignment.pairs import Pairs, PairValues, store_by_coordinate
from ota_jax.assignment.results import build_assignment_from_labels
from ota_jax.assignment.structures import Assignment, Scene
from ota_jax.geometry import boxes
from ota_jax.solvers.top_k import DynamicK, FixedK, cheapest_k, find_smallest


@dataclass(frozen=True, kw_only=True)
class SimOTA(Assigner):
    """Selects the k lowest-cost candidates of each ground truth.

    An ambiguous anchor is assigned to its minimum-cost ground truth. The defaults are those of
    YOLOX since January 2023.
    """

    prior: Prior | None = CenterWindow(radius=1.5)
    """Selects the candidate anchors. None allows all anchors."""
    cost: Cost = CrossEntropyCost() + LogIoUCost(weight=3.0, shift=1e-8, floor=0.0)
    """The matching cost of each pair."""
    k: DynamicK | FixedK = DynamicK(10)
    """Determines the number of anchors that each ground truth selects."""
    geometry: Geometry | None = None
    """Defines the overlap and the prior's containment test. None selects axis-aligned boxes."""

    @classmethod
    def paper(cls) -> Self:
        """Return the 2021 variant, which trained the released weights."""
        return cls(prior=CenterWindow(radius=2.5, margin=0.0, rescue=True, penalty=1e5))

    @property
    def uses_softmax(self) -> bool:
        return self.cost.uses_softmax

    def assign(self, scene: Scene) -> Assignment:
        prior = self.prior or AllAnchors()
        pairs = prior(scene, self.geometry)
        if pairs.index is None:
            pairs = pairs.where(_get_candidate_union(prior, scene, self.geometry))
        k = jnp.where(prior.get_fallback_mask(scene, self.geometry), 1, self._estimate_k(pairs))
        k = k * scene.targets.valid
        cost = self.cost(pairs, absolute=True)
        pairs, status = pairs.mask_non_finite(cost)
        return resolve_conflicts_as_yolox(pairs, cost, k, self.k.max_k)._replace(status=status)

    def _estimate_k(self, pairs: Pairs) -> Int[Array, " gt"]:
        """Estimate k from the IoUs with the deduplicated candidates of all ground truths."""
        if pairs.geometry is not None:
            return self._estimate_k_from_geometry(pairs)
        if pairs.allowed.size < len(pairs.scene.anchors):
            candidate_boxes = pairs.boxes.reshape(-1, 4)
            candidate_mask = pairs.select_first_gt(pairs.allowed).ravel()
        else:
            candidate_boxes = pairs.scene.predictions.boxes
            candidate_mask = pairs.candidate_anchor_mask
        # Zeroed boxes have IoU 0.
        candidate_boxes = store_by_coordinate(
            jnp.where(candidate_mask[:, None], candidate_boxes, 0)
        )
        return pairs.map_in_chunks(
            lambda chunk: self.k(boxes.iou(chunk.gt_boxes, candidate_boxes)), len(candidate_boxes)
        )

    def _estimate_k_from_geometry(self, pairs: Pairs) -> Int[Array, " gt"]:
        """Estimate k as `_estimate_k` does, but mask the overlaps: only boxes can be zeroed."""
        scene = pairs.scene
        if pairs.allowed.size < len(scene.anchors):
            anchor_index = pairs.anchor.ravel()
            predictions, anchors = jax.tree.map(
                lambda values: values[anchor_index], (scene.predictions, scene.anchors)
            )
            scene = Scene(predictions, scene.targets, replace(anchors, levels=()))
            candidate_mask = pairs.select_first_gt(pairs.allowed).ravel()
        else:
            candidate_mask = pairs.candidate_anchor_mask
        allowed = jnp.broadcast_to(candidate_mask, (len(pairs.allowed), len(candidate_mask)))
        return Pairs(scene, allowed, geometry=pairs.geometry).map_in_chunks(
            lambda chunk: self.k(chunk.iou, chunk.allowed), len(candidate_mask)
        )


def resolve_conflicts_as_yolox(
    pairs: Pairs, cost: PairValues, k: Int[Array, " gt"], max_k: int
) -> Assignment:
    """Select the k lowest-cost pairs of each ground truth, and resolve conflicts as YOLOX does.

    An anchor that is selected more than once is assigned to its minimum-cost ground truth, even
    if that ground truth did not select it.

    Args:
        pairs: The candidate pairs.
        cost: The matching cost of each pair.
        k: The number of pairs that each ground truth selects.
        max_k: A static upper bound of `k`.
    """
    if pairs.index is None:
        # Few of the dense pairs are selected, so store the selection as windows.
        cost = jnp.where(pairs.allowed, cost, jnp.inf)
        top_cost, top_index = find_smallest(cost, max_k)
        top_pairs = build_pairs_from_windows(pairs.scene, [top_index])
        selected_mask = jnp.isfinite(top_cost) & (jnp.arange(top_cost.shape[1]) < k[:, None])
        ambiguous = top_pairs.anchor_sum(jnp.int32(1), selected_mask) > 1
        min_cost_gt_index = _find_first_minimum(cost)
        selecting_gt_index = top_pairs.anchor_sum(top_pairs.gt + 1, selected_mask) - 1
        gt_index = jnp.where(ambiguous, min_cost_gt_index, selecting_gt_index)
        assignment = build_assignment_from_labels(pairs.scene, gt_index, ambiguous=ambiguous, k=k)
        if pairs.geometry is None:
            return assignment
        matched_mask = (pairs.gt == gt_index) & (pairs.iou > 0)
        return assignment._replace(matched_iou=pairs.anchor_sum(pairs.iou, matched_mask))
    selected_mask = cheapest_k(cost, pairs.allowed, k, max_k)
    ambiguous = pairs.gather(pairs.anchor_sum(jnp.int32(1), selected_mask)) > 1
    matched_mask = jnp.where(ambiguous, pairs.select_min_cost(cost, pairs.allowed), selected_mask)
    return pairs.build_assignment(matched_mask, selected_mask=selected_mask)._replace(k=k)


def _find_first_minimum(cost: PairValues) -> Int[Array, " anchors"]:
    """Return `cost.argmin(axis=0)` from two float minima, which a CPU vectorizes."""
    cost = jax.lax.optimization_barrier(cost)
    gt_index = jnp.arange(len(cost), dtype=jnp.float32)[:, None]
    return (
        jnp.where(cost == cost.min(axis=0), gt_index, len(cost) - 1).min(axis=0).astype(jnp.int32)
    )


def _get_candidate_union(
    prior: Prior, scene: Scene, geometry: Geometry | None
) -> Bool[Array, " anchors"]:
    """Return the anchors that satisfy `prior.near` or `prior.margin` for any ground truth."""
    mask = prior.near(scene).candidate_anchor_mask
    if prior.margin is not None:
        mask |= AllAnchors(margin=prior.margin)(scene, geometry).candidate_anchor_mask
    return mask
