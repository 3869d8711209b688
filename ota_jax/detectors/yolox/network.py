"""YOLOX's network (Ge et al., 2021). Layers are named as in the authors' checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from ota_jax.backbones.base import Backbone
from ota_jax.layers.basic import (
    PRIOR_BIAS_INIT,
    BatchNorm,
    Conv,
    HeadOutput,
    max_pool,
    resize_nearest,
)


@dataclass(frozen=True)
class ModelScale:
    """The depth and width multipliers that distinguish the YOLOX variants."""

    depth: float
    width: float
    depthwise: bool = False

    @property
    def base_channels(self) -> int:
        """The number of channels of the stem."""
        return int(64 * self.width)

    @property
    def base_block_count(self) -> int:
        """The number of bottleneck blocks in the shallowest CSP layers."""
        return max(1, round(3 * self.depth))


class ConvNormActivation(nn.Module):
    """Convolution, BatchNorm and SiLU."""

    features: int
    kernel_size: int = 1
    stride: int = 1
    groups: int = 1

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = Conv(
            self.features,
            self.kernel_size,
            self.stride,
            groups=self.groups,
            use_bias=False,
            name="conv",
        )
        return nn.silu(BatchNorm(epsilon=1e-3, momentum=0.03, name="bn")(conv, x))


class DepthwiseSeparableConv(nn.Module):
    """A depthwise 3x3 convolution and a pointwise one, each with BatchNorm and SiLU."""

    features: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[-1]
        x = ConvNormActivation(channels, 3, self.stride, groups=channels, name="dconv")(x)
        return ConvNormActivation(self.features, name="pconv")(x)


def _make_conv3x3(scale: ModelScale, features: int, name: str, stride: int = 1) -> nn.Module:
    if scale.depthwise:
        return DepthwiseSeparableConv(features, stride, name=name)
    return ConvNormActivation(features, 3, stride, name=name)


class Bottleneck(nn.Module):
    """A 1x1 and a 3x3 convolution that keep the number of channels."""

    scale: ModelScale
    use_shortcut: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[-1]
        y = ConvNormActivation(channels, name="conv1")(x)
        y = _make_conv3x3(self.scale, channels, "conv2")(y)
        return x + y if self.use_shortcut else y


class CSPLayer(nn.Module):
    """A cross stage partial layer: half of the channels bypass the bottleneck blocks."""

    scale: ModelScale
    features: int
    block_count: int
    use_shortcut: bool = False

    @nn.compact
    def __call__(self, *inputs: Array) -> Array:
        x = jnp.concatenate(inputs, axis=-1)
        main_branch = ConvNormActivation(self.features // 2, name="conv1")(x)
        shortcut = ConvNormActivation(self.features // 2, name="conv2")(x)
        for index in range(self.block_count):
            main_branch = Bottleneck(self.scale, self.use_shortcut, name=f"m_{index}")(main_branch)
        x = jnp.concatenate([main_branch, shortcut], axis=-1)
        return ConvNormActivation(self.features, name="conv3")(x)


class SpatialPyramidPooling(nn.Module):
    """Concatenates a feature map with its max pools of size 5, 9 and 13."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[-1]
        pooled = [ConvNormActivation(channels // 2, name="conv1")(x)]
        # Chained pools of size 5 give the same values, and are much faster.
        for _ in range(3):
            pooled.append(max_pool(pooled[-1], 5))
        return ConvNormActivation(channels, name="conv2")(jnp.concatenate(pooled, axis=-1))


class CSPDarknet(nn.Module):
    """The backbone. It returns feature maps at strides 8, 16 and 32."""

    scale: ModelScale

    @nn.compact
    def __call__(self, x: Array) -> list[Array]:
        scale = self.scale
        base_count = scale.base_block_count
        batch_size, height, width, _ = x.shape
        # The Focus stem: space-to-depth on 2x2 patches.
        x = x.reshape(batch_size, height // 2, 2, width // 2, 2, 3).transpose(0, 1, 3, 4, 2, 5)
        x = x.reshape(*x.shape[:3], 12)
        x = ConvNormActivation(scale.base_channels, 3, name="stem_conv")(x)
        feature_maps = []
        for stage, block_count in enumerate((base_count, 3 * base_count, 3 * base_count), 2):
            x = _make_conv3x3(scale, 2 * x.shape[-1], f"dark{stage}_0", stride=2)(x)
            x = CSPLayer(scale, x.shape[-1], block_count, use_shortcut=True, name=f"dark{stage}_1")(
                x
            )
            feature_maps.append(x)
        x = _make_conv3x3(scale, 2 * x.shape[-1], "dark5_0", stride=2)(x)
        x = SpatialPyramidPooling(name="dark5_1")(x)
        x = CSPLayer(scale, x.shape[-1], base_count, name="dark5_2")(x)
        return [*feature_maps[1:], x]


class PAFPN(nn.Module):
    """The backbone, and a path aggregation neck with a top-down and a bottom-up path."""

    scale: ModelScale
    backbone_config: Backbone | None = None

    @nn.compact
    def __call__(self, images: Array, sizes: Array) -> list[Array]:
        scale = self.scale
        channels = scale.base_channels

        def make_csp_layer(features: int, name: str) -> CSPLayer:
            return CSPLayer(scale, features, scale.base_block_count, name=name)

        if self.backbone_config is None:
            bgr_images = images[..., ::-1]
            c3, c4, c5 = CSPDarknet(scale, name="backbone")(bgr_images)
        else:
            network = self.backbone_config.network().copy(parent=self, name="backbone")
            c3, c4, c5 = self.backbone_config.extract_features(network, images, sizes)[-3:]

        lateral5 = ConvNormActivation(8 * channels, name="lateral_conv0")(c5)
        x = make_csp_layer(8 * channels, "C3_p4")(resize_nearest(lateral5, c4.shape[1:3]), c4)
        lateral4 = ConvNormActivation(4 * channels, name="reduce_conv1")(x)
        p3 = make_csp_layer(4 * channels, "C3_p3")(resize_nearest(lateral4, c3.shape[1:3]), c3)

        x = _make_conv3x3(scale, 4 * channels, "bu_conv2", stride=2)(p3)
        p4 = make_csp_layer(8 * channels, "C3_n3")(x, lateral4)
        x = _make_conv3x3(scale, 8 * channels, "bu_conv1", stride=2)(p4)
        p5 = make_csp_layer(16 * channels, "C3_n4")(x, lateral5)
        return [p3, p4, p5]


class DecoupledHead(nn.Module):
    """Separate classification and regression branches, whose weights the levels do not share."""

    scale: ModelScale
    class_count: int

    @nn.compact
    def __call__(self, feature_maps: Sequence[Array]) -> HeadOutput:
        channels = int(256 * self.scale.width)
        box_maps = []
        class_maps = []
        objectness_maps = []
        for level, feature_map in enumerate(feature_maps):
            class_features = ConvNormActivation(channels, name=f"stems_{level}")(feature_map)
            box_features = class_features
            for index in range(2):
                class_conv = _make_conv3x3(self.scale, channels, f"cls_convs_{level}_{index}")
                box_conv = _make_conv3x3(self.scale, channels, f"reg_convs_{level}_{index}")
                class_features = class_conv(class_features)
                box_features = box_conv(box_features)
            box_predictor = Conv(4, name=f"reg_preds_{level}")
            class_predictor = Conv(
                self.class_count, bias_init=PRIOR_BIAS_INIT, name=f"cls_preds_{level}"
            )
            objectness_predictor = Conv(1, bias_init=PRIOR_BIAS_INIT, name=f"obj_preds_{level}")
            box_maps.append(box_predictor(box_features))
            class_maps.append(class_predictor(class_features))
            objectness_maps.append(objectness_predictor(box_features))
        return HeadOutput.from_levels(
            box_maps, class_maps, objectness_maps, class_count=self.class_count
        )


class YOLOXNetwork(nn.Module):
    """Maps RGB images in [0, 255], whose sides are multiples of 32, to each head's output."""

    scale: ModelScale
    class_count: int
    head_names: Sequence[str] = ("head",)
    backbone_config: Backbone | None = None

    @nn.compact
    def __call__(self, images: Array, sizes: Array) -> list[HeadOutput]:
        feature_maps = PAFPN(self.scale, self.backbone_config, name="backbone")(images, sizes)
        return [
            DecoupledHead(self.scale, self.class_count, name=name)(feature_maps)
            for name in self.head_names
        ]
