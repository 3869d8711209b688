"""A depthwise convolution as a sum of shifted maps. XLA's grouped convolution is slow on a CPU."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array


def _list_taps(padded: Array, kernel_size: int, stride: int) -> list[Array]:
    """Return the input that each kernel position reads, in row-major order."""
    height, width = (side - kernel_size + 1 for side in padded.shape[1:3])
    return [
        jax.lax.slice(
            padded,
            (0, row, column, 0),
            (len(padded), row + height, column + width, padded.shape[3]),
            (1, stride, stride, 1),
        )
        for row in range(kernel_size)
        for column in range(kernel_size)
    ]


def _pad(x: Array, padding: list[tuple[int, int, int]]) -> Array:
    """Pad the spatial axes in a pass of its own, so that the taps have no bounds checks."""
    padded = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
    return jax.lax.optimization_barrier(padded)


def _sum_taps(padded: Array, kernel: Array, stride: int) -> Array:
    taps = _list_taps(padded, len(kernel), stride)
    weights = jnp.unstack(kernel.reshape(len(taps), -1))
    total = sum(tap.astype(jnp.float32) * weight for tap, weight in zip(taps, weights, strict=True))
    return jax.lax.optimization_barrier(jnp.asarray(total, padded.dtype))


@partial(jax.jit, static_argnames="stride")
def convolve(x: Array, kernel: Array, stride: int) -> Array:
    """Convolve each channel of an NHWC map with its own kernel, with symmetric padding."""
    return _sum_taps(_pad(x, [(len(kernel) // 2, len(kernel) // 2, 0)] * 2), kernel, stride)


@partial(jax.jit, static_argnames="stride")
def compute_gradients(
    x: Array, kernel: Array, cotangent: Array, stride: int
) -> tuple[Array, Array]:
    """Return the gradients of `convolve` with respect to `x` and `kernel`."""
    radius = len(kernel) // 2
    padding = [(radius, radius + (side - 1) % stride, stride - 1) for side in x.shape[1:3]]
    input_gradient = _sum_taps(_pad(cotangent, padding), kernel[::-1, ::-1], stride=1)
    kernel_gradient = _compute_kernel_gradient(x, len(kernel), stride, cotangent)
    return input_gradient, kernel_gradient.reshape(kernel.shape).astype(kernel.dtype)


def _compute_kernel_gradient(x: Array, kernel_size: int, stride: int, cotangent: Array) -> Array:
    """Shift `x` by columns and `cotangent` by rows, which takes 2k copies instead of k²."""
    padded = _pad(x, [(kernel_size // 2, kernel_size // 2, 0)] * 2)
    row_span, column_span = ((side - 1) * stride + 1 for side in cotangent.shape[1:3])
    columns = [
        jax.lax.slice_in_dim(padded, column, column + column_span, stride, axis=2)
        for column in range(kernel_size)
    ]
    rows = [
        _pad(cotangent, [(row, padded.shape[1] - row_span - row, stride - 1), (0, 0, 0)])
        for row in range(kernel_size)
    ]
    return (jnp.stack(rows)[:, None] * jnp.stack(columns)).sum(axis=(2, 3, 4), dtype=jnp.float32)
