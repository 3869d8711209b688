"""DETR, Co-DETR and panoptic DETR."""

from typing import Any

from ota_jax.assignment.methods.hungarian import Hungarian
from ota_jax.data.transforms.augmentation import ScaleAndCrop
from ota_jax.detectors.detr.detector import DETR
from ota_jax.detectors.detr.panoptic import PanopticDETR
from ota_jax.layers.transformer import Transformer
from ota_jax.recipes.families.resnet import FROZEN_LAYERS, IMAGENET_WEIGHTS, MINI_RESIZE
from ota_jax.recipes.optimizer import Optimizer, Schedule
from ota_jax.recipes.recipe import Recipe

MINI_DETECTOR: dict[str, Any] = {
    "backbone": "mini",
    "dilated": True,
    "transformer": Transformer(
        width=64, heads=4, feed_forward=128, encoder_layers=1, decoder_layers=3, dropout=0.0
    ),
    "queries": 16,
    "resize": MINI_RESIZE,
}
"""The detector arguments of the small recipes."""


def _build_recipe(backbone: str, detector_class: type[DETR] = DETR, **settings: Any) -> Recipe:
    return Recipe(
        detector=detector_class(backbone=backbone, **settings),
        assigner=Hungarian(),
        augmentation=ScaleAndCrop(scales=(0.64, 0.8, 1.0), crop=0.5),
        optimizer=Optimizer(
            kind="adamw", rate=1e-4, backbone_rate_multiplier=0.1, weight_decay=1e-4, clip=0.1
        ),
        schedule=Schedule(drops=(2 / 3,)),
        batch_size=64,
        epochs=300,
        init=IMAGENET_WEIGHTS[backbone],
        freeze=FROZEN_LAYERS,
    )


def _build_mini_recipe(detector: DETR, steps: int = 10_000, last_phase: float = 0.0) -> Recipe:
    return Recipe(
        detector=detector,
        assigner=Hungarian(),
        augmentation=ScaleAndCrop(),
        optimizer=Optimizer(kind="adamw", rate=1e-3, weight_decay=1e-4, clip=0.1),
        schedule=Schedule(
            warmup=0.02, decay="linear", decay_from=0.7, floor=0.0, last_phase=last_phase
        ),
        batch_size=16,
        least_steps=steps,
    )


RECIPES = {
    "detr-mini": _build_mini_recipe(DETR(**MINI_DETECTOR)),
    "detr-r50": _build_recipe("r50"),
    "detr-r101": _build_recipe("r101"),
    "detr-r50-dc5": _build_recipe("r50", dilated=True),
    "detr-r101-dc5": _build_recipe("r101", dilated=True),
    "co-detr-mini": _build_mini_recipe(
        DETR(**MINI_DETECTOR, collaborators=("atss",), extra_queries=16), steps=5000
    ),
    # The dense heads' loss weight is lambda_2 = 2 for each of the 6 decoder layers.
    "co-detr-r50": _build_recipe(
        "r50", collaborators=("atss", "max-iou"), extra_queries=300, collaborator_loss_weight=12.0
    ),
    "detr-panoptic-mini": _build_mini_recipe(
        PanopticDETR(**MINI_DETECTOR, mask_stride=2, masks_late=True), last_phase=0.25
    ),
    "detr-panoptic-r50": _build_recipe("r50", PanopticDETR),
    "detr-panoptic-r101": _build_recipe("r101", PanopticDETR),
}
