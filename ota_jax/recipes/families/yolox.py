"""YOLOX in its published sizes, and a small one for CPUs."""

from dataclasses import replace

from ota_jax.assignment.methods.simota import SimOTA
from ota_jax.data.transforms.mosaic import Mosaic
from ota_jax.detectors.yolox.detector import YOLOX
from ota_jax.geometry.resizing import Resize
from ota_jax.recipes.optimizer import Optimizer, Schedule
from ota_jax.recipes.recipe import Recipe

OPTIMIZER = Optimizer(
    kind="nesterov", rate=0.01, rate_batch=64, weight_decay=5e-4, decayed="kernels"
)
SCHEDULE = Schedule(
    warmup=5 / 300, warmup_power=2, decay_until=285 / 300, floor=0.05, last_phase=16 / 300
)


def _build_recipe(depth: float, width: float) -> Recipe:
    return Recipe(
        detector=YOLOX(depth=depth, width=width),
        assigner=SimOTA(),
        augmentation=Mosaic(scales=(0.75, 0.9, 1.0, 1.1, 1.25)),
        optimizer=OPTIMIZER,
        schedule=SCHEDULE,
        batch_size=64,
        epochs=300,
        average=0.9998,
    )


def _build_light_recipe(width: float, mosaic: float, depthwise: bool = False) -> Recipe:
    """Return the recipe of Nano or Tiny, which have smaller inputs and weaker augmentation."""
    return replace(
        _build_recipe(depth=0.33, width=width),
        detector=YOLOX(width=width, depthwise=depthwise, resize=Resize(416, 416)),
        augmentation=Mosaic(
            scales=(0.77, 1.0, 1.15, 1.3, 1.54), mosaic=mosaic, mixup=0, zoom=(0.5, 1.5)
        ),
    )


def _build_mini_recipe() -> Recipe:
    nano = _build_light_recipe(width=0.25, mosaic=0.5)
    return replace(
        nano,
        detector=YOLOX(width=0.25, resize=Resize(192, 192)),
        augmentation=replace(nano.augmentation, scales=(1.0,)),
        optimizer=replace(OPTIMIZER, rate_batch=None),
        schedule=replace(SCHEDULE, decay_until=0.9, last_phase=0.1),
        batch_size=8,
        epochs=0,
    )


RECIPES = {
    "yolox-mini": _build_mini_recipe(),
    "yolox-nano": _build_light_recipe(width=0.25, mosaic=0.5, depthwise=True),
    "yolox-tiny": _build_light_recipe(width=0.375, mosaic=1.0),
    "yolox-s": _build_recipe(depth=0.33, width=0.5),
    "yolox-m": _build_recipe(depth=0.67, width=0.75),
    "yolox-l": _build_recipe(depth=1.0, width=1.0),
    "yolox-x": _build_recipe(depth=1.33, width=1.25),
}
