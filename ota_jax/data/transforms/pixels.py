"""Image sampling and color jitter in JAX. Pixels are packed as uint32, so one gather reads RGB."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, UInt8, UInt32

from ota_jax.data.images import PAD_VALUE

type Channels = list[Float[Array, "height width"]]
"""The red, green and blue channels, from 0 to 255."""

CHANNEL_BIT_OFFSETS = 0, 8, 16


@jax.jit
def pack_rgb(images: UInt8[Array, "*n 3"]) -> UInt32[Array, "*n"]:
    """Pack each pixel into one uint32.

    Args:
        images: RGB images.
    """
    return _pack_channels([images[..., index] for index in range(3)])


def _pack_channels(channels: list[Array]) -> Array:
    red, green, blue = (
        channel.astype(jnp.uint32) << bit_offset
        for channel, bit_offset in zip(channels, CHANNEL_BIT_OFFSETS, strict=True)
    )
    return red | green | blue


def convert_to_uint8(channels: Channels) -> UInt8[Array, "height width 3"]:
    """Round and interleave channels into an RGB image.

    Args:
        channels: The red, green and blue channels.
    """
    packed = _pack_channels([(channel + 0.5).astype(jnp.int32) for channel in channels])
    # Without the barrier, XLA would compute each pixel three times, once per channel.
    packed = jax.lax.optimization_barrier(packed)
    return (packed[..., None] >> jnp.array(CHANNEL_BIT_OFFSETS, jnp.uint32)).astype(jnp.uint8)


def sample_bilinear(
    images: UInt32[Array, "images height width"],
    image_index: ArrayLike,
    x: Array,
    y: Array,
    height: Array,
    width: Array,
) -> Channels:
    """Interpolate packed images bilinearly. Points outside an image get `PAD_VALUE`.

    Args:
        images: Padded images from `pack_rgb`.
        image_index: The image that each point samples.
        x: The horizontal coordinates, measured from the top-left corner of the first pixel.
        y: The vertical coordinates, measured from the same corner.
        height: The unpadded height of each point's image.
        width: The unpadded width of each point's image.
    """

    def split_coordinate(coordinate: Array, length: Array) -> tuple[Array, Array]:
        coordinate = jnp.clip(coordinate - 0.5, 0, length - 1)
        return coordinate.astype(jnp.int32), coordinate - jnp.floor(coordinate)

    row, y_fraction = split_coordinate(y, height)
    column, x_fraction = split_coordinate(x, width)
    _, row_count, column_count = images.shape
    flat_pixels = images.ravel()
    flat_index = (image_index * row_count + row) * column_count + column
    # A neighbor beyond the edge has zero weight, so the value that is read for it is irrelevant.
    neighbors = [
        flat_pixels[min(offset, len(flat_pixels) - 1) :]
        .at[flat_index]
        .get(mode="clip", wrap_negative_indices=False)
        for offset in (0, 1, column_count, column_count + 1)
    ]
    is_in_image = (x >= 0) & (y >= 0) & (x < width) & (y < height)

    def interpolate_channel(bit_offset: int) -> Array:
        top_left, top_right, bottom_left, bottom_right = (
            (neighbor >> bit_offset & 255).astype(jnp.int32).astype(jnp.float32)
            for neighbor in neighbors
        )
        top = top_left + x_fraction * (top_right - top_left)
        bottom = bottom_left + x_fraction * (bottom_right - bottom_left)
        return jnp.where(is_in_image, top + y_fraction * (bottom - top), PAD_VALUE)

    return [interpolate_channel(bit_offset) for bit_offset in CHANNEL_BIT_OFFSETS]


def shift_hsv(channels: Channels, hsv_shift: Float[Array, " 3"]) -> Channels:
    """Add an offset to hue, saturation and value.

    Args:
        channels: The red, green and blue channels.
        hsv_shift: The offsets in OpenCV's units: hue has period 180, and the others range to 255.
    """
    red, green, blue = channels
    value = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = value - jnp.minimum(jnp.minimum(red, green), blue)
    hue_times_chroma = jnp.where(
        value == red,
        green - blue,
        jnp.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    hue = hue_times_chroma / jnp.maximum(chroma, 1e-3) + hsv_shift[0] / 30  # The period is 6.
    saturation = jnp.clip(chroma / jnp.maximum(value, 1e-3) + hsv_shift[1] / 255, 0, 1)
    value = jnp.clip(value + hsv_shift[2], 0, 255)

    def compute_channel(hue_offset: int) -> Array:
        sector = hue + hue_offset - 6 * jnp.floor((hue + hue_offset) / 6)
        return value * (1 - saturation * jnp.clip(jnp.minimum(sector, 4 - sector), 0, 1))

    return [compute_channel(hue_offset) for hue_offset in (5, 3, 1)]
