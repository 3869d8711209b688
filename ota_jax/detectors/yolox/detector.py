"""YOLOX (Ge et al., 2021, arXiv:2107.08430)."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ota_jax.assignment.head import HeadSpec
from ota_jax.assignment.structures import Assignment, Predictions, Scene
from ota_jax.backbones.base import Backbone
from ota_jax.backbones.lookup import resolve_backbone
from ota_jax.core.dtypes import promote_to_float32
from ota_jax.core.loss_terms import LossTerms
from ota_jax.detectors.dense import DenseDetector
from ota_jax.detectors.yolox.network import ModelScale, YOLOXNetwork
from ota_jax.errors import require
from ota_jax.geometry.anchors import Anchors
from ota_jax.geometry.detections import Detections
from ota_jax.geometry.resizing import Resize
from ota_jax.losses.dense import yolox_loss

MAX_LOG_SIZE = 30.0
"""Clamps the predicted log size: far above any image size, but the box area stays finite."""


@dataclass(frozen=True, kw_only=True)
class YOLOX(DenseDetector):
    """An anchor-free detector on CSP-Darknet. The defaults are those of YOLOX-s."""

    depth: float = 0.33
    """The depth multiplier, which scales the number of blocks in each CSP layer."""
    width: float = 0.5
    """The width multiplier, which scales the number of channels."""
    depthwise: bool = False
    """Whether 3x3 convolutions are depthwise separable, as in YOLOX-Nano."""
    resize: Resize = Resize(640, 640)
    """The bounds on the shorter and longer side that input images are resized to."""
    min_score: float = 0.001
    """The score threshold that is applied before NMS."""
    anchor_scale: float = 4.0
    """The anchor size, in strides, for assigners that need anchor boxes."""
    backbone: str | Backbone | None = None
    """A backbone whose last strides are 8, 16 and 32. None selects CSP-Darknet."""

    default_nms_iou: ClassVar[float] = 0.65
    head_spec: ClassVar[HeadSpec] = HeadSpec(has_objectness=True)
    backbone_prefix: ClassVar[str] = "backbone.backbone"

    def get_backbone(self) -> Backbone | None:
        if self.backbone is None:
            return None
        backbone = resolve_backbone(self.backbone, frozen_norm=False)
        require(
            backbone.strides[-3:] == (8, 16, 32),
            f"detector.backbone must end in the strides (8, 16, 32) for YOLOX, got {backbone.strides}.",
        )
        return backbone

    def network(self) -> YOLOXNetwork:
        scale = ModelScale(self.depth, self.width, self.depthwise)
        return YOLOXNetwork(scale, self.classes, self.head_names, self.get_backbone())

    def anchors(self, padded_size: tuple[int, ...]) -> Anchors:
        return Anchors.grid(padded_size, (8, 16, 32), offset=0.5, scales=(self.anchor_scale,))

    def heads(
        self, network: YOLOXNetwork, images: Array, sizes: Array, anchors: Anchors
    ) -> list[Predictions]:
        def decode_boxes(regression: Array) -> Array:
            stride = anchors.strides[:, None]
            center = anchors.points + (regression[..., :2] - 0.5) * stride
            half_size = jnp.exp(jnp.minimum(regression[..., 2:], MAX_LOG_SIZE)) * stride / 2
            return jnp.concatenate([center - half_size, center + half_size], axis=-1)

        return [
            Predictions(decode_boxes(output.boxes), output.class_logits, output.objectness_logits)
            for output in network(images, sizes)
        ]

    def terms(self, scene: Scene, assignment: Assignment, is_final_phase: ArrayLike) -> LossTerms:
        return yolox_loss(scene, assignment, l1=is_final_phase)

    def candidates(self, predictions: Predictions, anchors: Anchors) -> Detections:
        predictions = jax.tree.map(promote_to_float32, predictions)
        assert predictions.objectness_logits is not None
        class_scores = jax.nn.sigmoid(predictions.class_logits.max(axis=1))
        scores = class_scores * jax.nn.sigmoid(predictions.objectness_logits)
        return Detections(predictions.boxes, scores, predictions.class_logits.argmax(axis=1))
