"""RetinaNet."""

from ota_jax.assignment.methods.max_iou import MaxIoU
from ota_jax.detectors.retinanet.detector import RetinaNet
from ota_jax.recipes.families.resnet import MINI_PYRAMID, build_1x_recipe, build_mini_recipe

RECIPES = {
    "retinanet-mini": build_mini_recipe(
        RetinaNet(
            **MINI_PYRAMID, depth=2, groups=4, anchor_scales=(2.0, 2.8), anchor_ratios=(1.0,)
        ),
        MaxIoU(),
    ),
    "retinanet-r50": build_1x_recipe(RetinaNet(p6_from_c5=True), MaxIoU()),
}
