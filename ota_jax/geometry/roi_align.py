"""RoIAlign (He et al., 2017), from one map or from a pyramid."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ota_jax.core.dtypes import promote_to_float32
from ota_jax.geometry import boxes


def roi_align(
    feature_maps: Sequence[Float[Array, "_ _ channels"]],
    regions: Float[Array, "regions 4"],
    strides: Sequence[float],
    *,
    size: int = 7,
    samples: int = 2,
    aligned: bool = False,
    canonical: float = 14.0,
) -> Float[Array, "regions size size channels"]:
    """Pool each region of one image into `size` x `size` bins, as torchvision does.

    Args:
        feature_maps: The pyramid levels, finest first.
        regions: `xyxy` boxes in image pixels.
        strides: The stride of each level.
        size: The number of bins per axis.
        samples: The sampling ratio: a bin is the mean of `samples`² bilinear samples.
        aligned: Whether to shift the samples by half a cell.
        canonical: A region is pooled from the coarsest level on which `sqrt(area)` is at least this
            many cells, or else from the finest.
    """
    sides = jnp.sqrt(boxes.area(regions))
    level = (sides[:, None] * (1 + 1e-6) >= canonical * jnp.array(strides[1:])).sum(axis=1)
    shapes = np.array([feature_map.shape[:2] for feature_map in feature_maps])
    level_offset = jnp.asarray(np.cumsum([0, *shapes.prod(axis=1)]))[level]
    height, width = jnp.asarray(shapes)[level].T
    scaled_regions = regions / jnp.array(strides)[level, None]
    x1, y1, x2, y2 = boxes.unstack_corners(scaled_regions - (0.5 if aligned else 0.0))

    def compute_bilinear_taps(low: Array, high: Array, cell_count: Array) -> tuple[Array, Array]:
        """Return the cell indices that each bin reads along one axis, and their weights."""
        length = high - low if aligned else jnp.maximum(high - low, 1)
        last_cell = cell_count[:, None] - 1
        sample_count = size * samples
        coordinate = (
            low[:, None] + length[:, None] * (jnp.arange(sample_count) + 0.5) / sample_count
        )
        is_in_bounds = (coordinate >= -1) & (coordinate <= last_cell + 1)
        coordinate = jnp.clip(coordinate, 0, last_cell)
        lower_cell = coordinate.astype(jnp.int32)
        cell = jnp.stack([lower_cell, jnp.minimum(lower_cell + 1, last_cell)], axis=-1)
        fraction = coordinate - lower_cell
        weight = jnp.stack([1 - fraction, fraction], axis=-1) * is_in_bounds[..., None]
        return cell.reshape(len(low), size, -1), weight.reshape(len(low), size, -1) / samples

    row, row_weight = compute_bilinear_taps(y1, y2, height)
    column, column_weight = compute_bilinear_taps(x1, x2, width)
    row_offset = level_offset[:, None, None] + row * width[:, None, None]
    index = row_offset[:, :, None, :, None] + column[:, None, :, None, :]
    weight = row_weight[:, :, None, :, None] * column_weight[:, None, :, None, :]
    features = jnp.concatenate(
        [feature_map.reshape(-1, feature_map.shape[-1]) for feature_map in feature_maps]
    )
    # The gradient of a gather is a scatter-add, which accumulates in the type of its operand.
    indexer = promote_to_float32(features).at[index]
    values = indexer.get(mode="promise_in_bounds", wrap_negative_indices=False)
    return (values * weight[..., None]).sum(axis=(3, 4)).astype(features.dtype)
