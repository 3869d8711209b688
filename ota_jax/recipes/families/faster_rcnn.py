"""Faster R-CNN with a feature pyramid."""

from ota_jax.assignment.methods.max_iou import MaxIoU
from ota_jax.detectors.faster_rcnn.detector import FasterRCNN
from ota_jax.recipes.families.resnet import MINI_PYRAMID, build_1x_recipe, build_mini_recipe

RECIPES = {
    "faster-rcnn-mini": build_mini_recipe(
        FasterRCNN(
            **MINI_PYRAMID,
            anchor_scales=(2.0, 2.8),
            anchor_ratios=(1.0,),
            sampled_anchors=64,
            proposals=48,
            sampled_regions=48,
            pooled_size=5,
            pooled_samples=1,
            head_width=128,
        ),
        MaxIoU.rpn(),
    ),
    "faster-rcnn-r50": build_1x_recipe(
        FasterRCNN(post_nms_training_proposals=1000, roi_smooth_l1_beta=1.0, clip_before_nms=True),
        MaxIoU.rpn(),
        learning_rate=0.02,
    ),
}
