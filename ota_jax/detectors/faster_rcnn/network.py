"""The heads of Faster R-CNN's two stages."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ota_jax.detectors.pyramid.network import Tower, make_head_conv, make_neck_conv
from ota_jax.layers.basic import Conv, HeadOutput, relu

BOX_DELTA_INIT = nn.initializers.normal(0.001)


class RPNHead(nn.Module):
    """The region proposal network: one class-agnostic logit and box deltas for each anchor."""

    anchors_per_cell: int

    @nn.compact
    def __call__(self, feature_maps: Sequence[Array]) -> HeadOutput:
        tower = Tower(depth=1, groups=0, name="tower")
        objectness_predictor = make_head_conv(self.anchors_per_cell, 1, "obj_pred")
        box_predictor = make_head_conv(4 * self.anchors_per_cell, 1, "box_pred")
        features = [tower(x) for x in feature_maps]
        box_maps = [box_predictor(x) for x in features]
        class_maps = [objectness_predictor(x) for x in features]
        return HeadOutput.from_levels(box_maps, class_maps, class_count=1)


class RoIHead(nn.Module):
    """The second stage: class logits with background last, and box deltas for each class."""

    class_count: int
    hidden_features: int

    @nn.compact
    def __call__(
        self, roi_features: Float[Array, "batch rois h w channels"]
    ) -> tuple[Float[Array, "batch rois classes+1"], Float[Array, "batch rois classes 4"]]:
        batch_size, roi_count = roi_features.shape[:2]
        x = roi_features.reshape(batch_size, roi_count, 1, -1)
        for name in "fc6", "fc7":
            x = relu(make_neck_conv(self.hidden_features, 1, name)(x))
        box_predictor = Conv(
            4 * self.class_count,
            kernel_init=BOX_DELTA_INIT,
            bias_init=nn.initializers.zeros,
            name="cls_pred_boxes",
        )
        deltas = box_predictor(x).astype(jnp.float32)
        logits = make_head_conv(self.class_count + 1, 1, "cls_pred")(x).astype(jnp.float32)
        return logits[:, :, 0], deltas.reshape(batch_size, roi_count, self.class_count, 4)
