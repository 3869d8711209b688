"""The task-aligned assignment of YOLOv8 to YOLO26, with the labels of Ultralytics 8.4."""

import itertools
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ota_jax.assignment.base import Assigner
from ota_jax.assignment.methods.task_aligned import compute_alignment
from ota_jax.assignment.pairs import Pairs, PairValues
from ota_jax.assignment.results import build_assignment_from_labels
from ota_jax.assignment.structures import BACKGROUND, Assignment, Scene
from ota_jax.assignment.tiles import (
    BOUND_SLACK,
    find_reachable_tiles,
    find_top_pairs,
    select_pairs,
)
from ota_jax.errors import require_positive
from ota_jax.geometry import boxes
from ota_jax.solvers.tile_search import map_selected

EPSILON = 1e-9


@dataclass(frozen=True, kw_only=True)
class YOLOv8(Assigner):
    """Selects the top k anchors inside each ground truth's box, by score^alpha · CIoU^beta.

    An ambiguous anchor goes to the ground truth of highest CIoU whose box contains it.
    `Assignment.quality` is the soft target: that metric, scaled so that its maximum per ground
    truth equals the maximum CIoU.
    """

    k: int = 10
    """The number of anchors that each ground truth selects."""
    alpha: float = 0.5
    """The exponent of the classification score."""
    beta: float = 6
    """The exponent of the CIoU."""
    max_positives: int | None = None
    """The second top-k, applied after conflicts are resolved. 1 makes the assignment one-to-one."""
    regression_range: float = 15
    """The distance in strides that the head can regress. A long, thin box that needs a coarser
    level's range is widened to that level's stride, and gets no anchors on finer levels."""

    def __post_init__(self) -> None:
        require_positive(self, "k", "beta", "max_positives", "regression_range")

    @property
    def one_to_one(self) -> bool:
        return self.max_positives == 1

    def to_one_to_one(self) -> Self:
        """Return the variant for a head without NMS: YOLO26's best of the top 7."""
        return self.replace(k=min(self.k, 7), max_positives=1)

    def assign(self, scene: Scene) -> Assignment:
        regions = self._compute_regions(scene)
        scene = scene._replace(targets=scene.targets._replace(extras=regions))
        selected, _, status = find_top_pairs(
            scene, self._compute_metric, self._bound_metric, _bound_tiles, self.k
        )
        ambiguous = selected.anchor_sum(jnp.int32(1), selected.allowed) > 1

        # From here on, each selected anchor is one row.
        is_positive = selected.select_first_gt(selected.allowed).ravel()
        anchor_index = selected.anchor.ravel()
        needs_resolution = is_positive & ambiguous[anchor_index]
        gt_index = map_selected(
            _find_best_gt, scene, anchor_index, needs_resolution, selected.gt.ravel()
        )
        matches = select_pairs(scene, gt_index, anchor_index[:, None])
        overlap = _compute_overlap(matches)[:, 0]
        metric = self._compute_metric(matches)[:, 0]
        is_positive &= jnp.isfinite(metric)

        def compute_gt_maximum(values: Array, mask: Array) -> Array:
            maximum = jnp.full(len(selected.allowed), -1, values.dtype)
            return maximum.at[gt_index].max(jnp.where(mask, values, -1))[gt_index]

        if self.max_positives is not None:
            remaining = is_positive
            for _ in range(self.max_positives):
                is_best = remaining & (metric == compute_gt_maximum(metric, remaining))
                priority = len(scene.anchors) - anchor_index
                remaining &= ~(is_best & (priority == compute_gt_maximum(priority, is_best)))
            is_positive &= ~remaining
        scale = compute_gt_maximum(overlap, is_positive) / (
            compute_gt_maximum(metric, is_positive) + EPSILON
        )

        positive_mask = is_positive[:, None]
        labels = matches.anchor_sum(gt_index[:, None] - BACKGROUND, positive_mask) + BACKGROUND
        k = selected.allowed.sum(axis=1, dtype=jnp.int32)
        return build_assignment_from_labels(scene, labels, ambiguous=ambiguous, k=k)._replace(
            quality=matches.anchor_sum((metric * scale)[:, None], positive_mask), status=status
        )

    def _compute_regions(self, scene: Scene) -> dict[str, Array]:
        """Return the box that holds each ground truth's candidates, and their minimum stride."""
        gt_boxes = scene.targets.boxes
        strides = sorted(level.stride for level in scene.anchors.levels)
        if not strides:
            return {"region": gt_boxes, "min_stride": jnp.zeros(len(gt_boxes))}
        sides = gt_boxes[:, 2:] - gt_boxes[:, :2]
        stride = jnp.full(len(sides), strides[0])
        for finer, coarser in itertools.pairwise(strides):
            is_long = sides.max(axis=1) > 2 * self.regression_range * finer
            stride = jnp.where(is_long & (sides.min(axis=1) >= coarser / 3), coarser, stride)
        min_side = jnp.maximum(strides[:2][-1], 1.001 * stride)[:, None]
        center_and_size = jnp.hstack([boxes.centers(gt_boxes), jnp.maximum(sides, min_side)])
        is_widened = (sides < min_side).any(axis=1)
        return {"region": boxes.from_cxcywh(center_and_size), "min_stride": stride * is_widened}

    def _compute_metric(self, pairs: Pairs) -> PairValues:
        metric = compute_alignment(pairs, _compute_overlap(pairs), self.alpha, self.beta)
        return jnp.where(_is_candidate(pairs), metric, 0)

    def _bound_metric(self, pairs: Pairs) -> PairValues:
        return jnp.where(_is_candidate(pairs), BOUND_SLACK * pairs.iou**self.beta, 0)


def _bound_tiles(scene: Scene) -> Float[Array, "gt tiles"]:
    is_reachable = find_reachable_tiles(scene.targets.extras["region"], scene.anchors.points)
    return jnp.where(is_reachable, 1.0, 0.0)


def _is_candidate(pairs: Pairs) -> Bool[Array, "gt window"]:
    margin = boxes.compute_boundary_distance(pairs.points, pairs.get_gt_extra("region"))
    is_on_open_level = pairs.gather(pairs.scene.anchors.strides) >= pairs.get_gt_extra("min_stride")
    return pairs.allowed & (margin > EPSILON) & is_on_open_level


def _compute_overlap(pairs: Pairs) -> PairValues:
    return jnp.maximum(boxes.ciou(pairs.gt_boxes, pairs.boxes), 0)


def _find_best_gt(scene: Scene, anchor_index: Int[Array, ""]) -> Int[Array, ""]:
    """Return the ground truth of highest CIoU, among those for which the anchor is a candidate."""
    pairs = Pairs(scene, scene.targets.valid[:, None], anchor_index.reshape(1, 1))
    return jax.lax.argmax(
        jnp.where(_is_candidate(pairs), _compute_overlap(pairs), 0)[:, 0], 0, jnp.int32
    )
