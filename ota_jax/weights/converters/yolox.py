"""Convert checkpoints of the official YOLOX implementation."""

import re

from ota_jax.data.coco_classes import COCO_CLASSES
from ota_jax.detectors.yolox.detector import YOLOX
from ota_jax.geometry.resizing import Resize
from ota_jax.inference.model import Model
from ota_jax.weights.converters.base import (
    build_model,
    convert_state_dict,
    create_placeholder_classes,
)
from ota_jax.weights.torch_files import StateDict

STEM_BIAS = "backbone.backbone.stem.conv.bn.bias"
CLASSIFIER_BIAS = "head.cls_preds.0.bias"


def is_yolox(state_dict: StateDict) -> bool:
    """Return whether a checkpoint has YOLOX's layer names.

    Args:
        state_dict: The tensors.
    """
    return CLASSIFIER_BIAS in state_dict and STEM_BIAS in state_dict


def convert_yolox(source: object, state_dict: StateDict) -> Model:
    """Return a YOLOX model, with its depth and width inferred from the weights.

    Args:
        source: The checkpoint's name, for error messages.
        state_dict: The tensors. If there are 80 classes, they are assumed to be COCO's.
    """
    width = len(state_dict[STEM_BIAS]) / 64
    class_count = len(state_dict[CLASSIFIER_BIAS])
    block_pattern = re.compile(r".*dark2\.1\.m\.\d+\.conv1\.bn\.bias")
    block_count = sum(1 for name in state_dict if block_pattern.fullmatch(name))
    image_side = 416 if width < 0.5 else 640
    detector = YOLOX(
        classes=class_count,
        depth=round(block_count / 3, 2),
        width=width,
        depthwise=any(".dconv." in name for name in state_dict),
        resize=Resize(image_side, image_side),
    )
    weights = convert_state_dict(state_dict, [(r"stem\.conv\.", "stem_conv.")])
    is_coco = class_count == len(COCO_CLASSES)
    classes = COCO_CLASSES if is_coco else create_placeholder_classes(class_count)
    return build_model(source, detector, weights, classes, "simota")
