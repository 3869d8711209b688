"""ATSS: Adaptive Training Sample Selection (Zhang et al., 2020, arXiv:1912.02424)."""

from dataclasses import dataclass

import jax.numpy as jnp

from ota_jax.assignment.base import Assigner, replace_boxes_with_anchors
from ota_jax.assignment.candidates import NearestAnchors, Prior
from ota_jax.assignment.structures import Assignment, Scene


@dataclass(frozen=True, kw_only=True)
class ATSS(Assigner):
    """Selects candidates inside the box whose anchor IoU is >= the mean plus standard deviation."""

    prior: Prior = NearestAnchors(r=3)
    """Selects the candidates over which the IoU statistics are computed."""

    def assign(self, scene: Scene) -> Assignment:
        pairs = self.prior(replace_boxes_with_anchors(scene))
        iou = pairs.iou
        mean = iou.mean(axis=1, keepdims=True, where=pairs.allowed)
        std = iou.std(axis=1, ddof=1, keepdims=True, where=pairs.allowed)
        # The tolerance lets equal IoUs reach their own mean, regardless of rounding.
        threshold = (mean + jnp.nan_to_num(std)) * (1 - 1e-6)
        return pairs.settle((iou >= threshold) & (pairs.margin > 0), -iou)
