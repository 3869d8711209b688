"""YOLOv1's label assignment (Redmon et al., 2016, arXiv:1506.02640)."""

from dataclasses import dataclass

import jax.numpy as jnp

from ota_jax.assignment.base import Assigner
from ota_jax.assignment.candidates import (
    build_pairs_from_windows,
    get_window_indices,
    is_center_in_image,
)
from ota_jax.assignment.structures import Assignment, Scene
from ota_jax.geometry import boxes
from ota_jax.solvers.top_k import cheapest_k


@dataclass(frozen=True, kw_only=True)
class CenterCell(Assigner):
    """Assigns each ground truth to the highest-IoU prediction in the cell at its center.

    On a feature pyramid it uses the level whose anchor area is closest to the ground truth's. If
    two ground truths select the same anchor, the one with the lower IoU is unmatched.
    """

    @property
    def needs_grid(self) -> bool:
        return True

    def assign(self, scene: Scene) -> Assignment:
        windows = [get_window_indices(scene, level, 1, 1) for level in scene.anchors.levels]
        pairs = build_pairs_from_windows(scene, windows)
        gt_area = jnp.maximum(boxes.area(pairs.gt_boxes), boxes.EPSILON)
        log_area_ratio = jnp.abs(jnp.log(boxes.area(pairs.gather(scene.anchors.boxes)) / gt_area))
        strides = pairs.gather(scene.anchors.strides)
        best_index = log_area_ratio.argmin(axis=1, keepdims=True)
        is_best_level = strides == jnp.take_along_axis(strides, best_index, axis=1)
        candidate_mask = pairs.allowed & is_best_level & is_center_in_image(scene)[:, None]
        return pairs.settle(cheapest_k(-pairs.iou, candidate_mask, 1, 1), -pairs.iou)
