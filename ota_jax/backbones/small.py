"""The backbone of the models that train on a CPU."""

import flax.linen as nn
from jax import Array

from ota_jax.layers.basic import Conv, group_norm, relu

STEM_CHANNELS = 24
STAGE_CHANNELS = 32, 64, 96


def _apply_conv_block(
    x: Array, channels: int, suffix: str, kernel_size: int = 3, stride: int = 1
) -> Array:
    x = Conv(channels, kernel_size, stride, use_bias=False, name=f"conv{suffix}")(x)
    return relu(group_norm(x, groups=4, name=f"norm{suffix}"))


class SmallBackbone(nn.Module):
    """A 4x4 patch embedding, followed by residual stages with GroupNorm."""

    stage_count: int
    """The number of output feature maps, from stride 4. At most 4."""

    @nn.compact
    def __call__(self, x: Array, sizes: Array | None = None) -> list[Array]:
        batch_size, height, width, _ = x.shape
        patches = x.reshape(batch_size, height // 4, 4, width // 4, 4 * 3).swapaxes(2, 3)
        patches = patches.reshape(*patches.shape[:3], 4 * 4 * 3)
        feature_maps = [_apply_conv_block(patches, STEM_CHANNELS, "0", kernel_size=1)]
        for stage, channels in enumerate(STAGE_CHANNELS[: self.stage_count - 1], 1):
            x = _apply_conv_block(feature_maps[-1], channels, f"{stage}a", stride=2)
            feature_maps.append(x + _apply_conv_block(x, channels, f"{stage}b"))
        return feature_maps
