"""FCOS's label assignment (Tian et al., 2019, arXiv:1904.01355)."""

import functools
import itertools
from dataclasses import dataclass

import jax.numpy as jnp

from ota_jax.assignment.base import Assigner
from ota_jax.assignment.candidates import CenterWindow, Prior
from ota_jax.assignment.structures import Assignment, Scene
from ota_jax.geometry import boxes


@dataclass(frozen=True, kw_only=True)
class FCOS(Assigner):
    """Center sampling with a regression range per level. The smallest box gets ambiguous points.

    `prior=AllAnchors(margin=0)` gives the original paper's rule, which uses the entire box.
    """

    prior: Prior = CenterWindow(radius=1.5, margin=0.0)
    """Selects the candidate points of each ground truth."""
    reach: float = 8.0
    """The upper bound of a level's regression range: the maximum distance from the point to a box
    side, in strides. It is also the next level's lower bound. The last level has no upper bound."""

    @property
    def needs_grid(self) -> bool:
        return True

    def assign(self, scene: Scene) -> Assignment:
        pairs = self.prior(scene)
        side_distances = boxes.compute_side_distances(pairs.points, pairs.gt_boxes)
        max_distance = functools.reduce(jnp.maximum, side_distances)
        selected_mask = pairs.allowed
        for finer, coarser in itertools.pairwise(scene.anchors.levels):
            bound = self.reach * finer.stride
            is_other_level = (pairs.anchor < finer.start) | (pairs.anchor >= finer.stop)
            selected_mask &= is_other_level | (max_distance <= bound)
            selected_mask &= (pairs.anchor < coarser.start) | (max_distance >= bound)
        gt_area = jnp.broadcast_to(boxes.area(pairs.gt_boxes), selected_mask.shape)
        return pairs.settle(selected_mask, gt_area)
