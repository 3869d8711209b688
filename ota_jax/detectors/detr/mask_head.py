"""DETR's mask head, split into a per-image and a per-query computation."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from ota_jax.detectors.detr.encoder_output import EncoderOutput
from ota_jax.layers.basic import FAN_IN_UNIFORM_INIT, Conv, group_norm, resize_nearest
from ota_jax.layers.transformer import MASKED_LOGIT, apply_linear


def _apply_conv(x: Array, features: int, kernel_size: int, name: str) -> Array:
    conv = Conv(
        features,
        kernel_size,
        kernel_init=FAN_IN_UNIFORM_INIT,
        bias_init=nn.initializers.zeros,
        name=name,
    )
    return conv(x)


def _apply_split_conv(x: Array, channels: int, name: str, use_bias: bool) -> Array:
    """Apply the part of a `channels` to `channels` 3x3 convolution that reads the channels in `x`.

    The initializer uses the fan-in of the whole convolution.
    """
    kernel_init = nn.initializers.variance_scaling(x.shape[-1] / channels, "fan_in", "uniform")
    conv = Conv(
        channels,
        3,
        use_bias=use_bias,
        kernel_init=kernel_init,
        bias_init=nn.initializers.zeros,
        name=name,
    )
    return conv(x)


def _apply_norm_activation(x: Array, stage: int) -> Array:
    return nn.relu(group_norm(x, math.gcd(8, x.shape[-1]), f"gn{stage}"))


class MaskContext(NamedTuple):
    """The mask head's features that all queries of an image share."""

    keys: Float[Array, "batch h w width"]
    valid_mask: Bool[Array, "batch h w"]
    """False on the padding."""
    image_features: Float[Array, "batch h w channels"]
    """The part of the first convolution's output that comes from the backbone's channels."""
    laterals: list[Array]
    """The lateral connections of the upsampling path, in order of decreasing stride."""


class MaskContextEncoder(nn.Module):
    """Computes the `MaskContext` once per image."""

    head_count: int

    @nn.compact
    def __call__(self, encoded: EncoderOutput) -> MaskContext:
        projected = encoded.projected
        width = projected.shape[-1]
        return MaskContext(
            keys=apply_linear(encoded.memory_map, width, "k_linear"),
            valid_mask=jnp.reshape(jnp.asarray(encoded.memory.valid_mask), projected.shape[:3]),
            image_features=_apply_split_conv(
                projected, width + self.head_count, "lay1", use_bias=True
            ),
            laterals=[
                _apply_conv(feature_map, width // 2**index, 1, f"adapter{index}")
                for index, feature_map in enumerate(reversed(encoded.backbone_features), 1)
            ],
        )


class MaskDecoder(nn.Module):
    """Decodes each query's attention maps into mask logits at stride 4."""

    head_count: int

    @nn.compact
    def __call__(
        self, context: MaskContext, queries: Float[Array, "batch queries width"]
    ) -> Float[Array, "batch queries h w"]:
        batch_size, query_count, width = queries.shape

        def add_image_features(x: Array, image_features: Array) -> Array:
            per_query = x.reshape(batch_size, query_count, *x.shape[1:])
            return (per_query + image_features[:, None]).reshape(x.shape)

        x = self._compute_attention_maps(context, apply_linear(queries, width, "q_linear"))
        x = _apply_split_conv(x, width + self.head_count, "lay1_attention", use_bias=False)
        x = _apply_norm_activation(add_image_features(x, context.image_features), stage=1)
        x = _apply_norm_activation(_apply_conv(x, width // 2, 3, "lay2"), stage=2)
        for stage, lateral in enumerate(context.laterals, 3):
            x = add_image_features(resize_nearest(x, lateral.shape[1:3]), lateral)
            x = _apply_norm_activation(_apply_conv(x, x.shape[-1] // 2, 3, f"lay{stage}"), stage)
        logits = _apply_conv(x, 1, 3, "out_lay")
        return logits.reshape(batch_size, query_count, *x.shape[1:3]).astype(jnp.float32)

    def _compute_attention_maps(self, context: MaskContext, queries: Array) -> Array:
        query = queries.reshape(*queries.shape[:-1], self.head_count, -1)
        key = context.keys.reshape(*context.keys.shape[:-1], self.head_count, -1)
        logits = jnp.einsum("bqnc,bhwnc->bqhwn", query * query.shape[-1] ** -0.5, key)
        valid_mask = context.valid_mask[:, None, ..., None]
        logits = jnp.where(valid_mask, logits.astype(jnp.float32), MASKED_LOGIT)
        # As in the authors' code, one softmax normalizes over heads and positions jointly.
        attention_maps = jax.nn.softmax(logits, axis=(2, 3, 4))
        return attention_maps.reshape(-1, *attention_maps.shape[2:]).astype(queries.dtype)


class MaskHead(nn.Module):
    """The container of the `per_image` and `per_query` modules."""

    head_count: int
    """The number of attention heads."""

    def setup(self) -> None:
        self.per_image = MaskContextEncoder(self.head_count)
        self.per_query = MaskDecoder(self.head_count)
