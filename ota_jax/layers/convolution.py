"""A two-dimensional convolution with a CPU-specific implementation, chosen at lowering time."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
from jax import Array

from ota_jax.layers import depthwise, winograd

_convolve_nhwc = partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def convolve(
    x: Array,
    kernel: Array,
    stride: int,
    dilation: int,
    groups: int,
    output_scale: Array | None = None,
) -> Array:
    """Apply a 2D convolution with symmetric padding, in the dtype of `x`.

    Args:
        x: An NHWC feature map.
        kernel: A square HWIO kernel of odd size.
        stride: The stride along both spatial axes.
        dilation: The kernel dilation along both spatial axes.
        groups: The number of channel groups.
        output_scale: A factor for each output channel.
    """
    return _convolve_by_platform(x, kernel, output_scale, stride, dilation, groups)


def _convolve(x: Array, kernel: Array, stride: int, dilation: int, groups: int = 1) -> Array:
    padding = [(len(kernel) // 2 * dilation,) * 2] * 2
    return _convolve_nhwc(
        x, kernel, (stride,) * 2, padding, None, (dilation,) * 2, feature_group_count=groups
    )


def _convolve_pointwise(x: Array, kernel: Array, stride: int) -> Array:
    """Compute a 1x1 convolution as a matrix product, which is twice as fast on a CPU."""
    x = x[:, ::stride, ::stride]
    return (x.reshape(-1, x.shape[-1]) @ kernel[0, 0]).reshape(*x.shape[:-1], -1)


def _compute_input_gradient(
    kernel: Array, input_size: tuple[int, ...], stride: int, dilation: int, cotangent: Array
) -> Array:
    pad_width = len(kernel) // 2 * dilation
    padding = [(pad_width, pad_width + (side - 1) % stride) for side in input_size]
    flipped_kernel = kernel[::-1, ::-1].swapaxes(2, 3)
    return _convolve_nhwc(
        cotangent, flipped_kernel, (1, 1), padding, (stride,) * 2, (dilation,) * 2
    )


def _compute_kernel_gradient(
    x: Array, kernel_size: int, stride: int, dilation: int, cotangent: Array
) -> Array:
    pad_width = kernel_size // 2 * dilation
    padding = [(pad_width, pad_width - (side - 1) % stride) for side in x.shape[1:3]]
    x = x.transpose(3, 1, 2, 0)
    cotangent = cotangent.transpose(1, 2, 0, 3)
    gradient = _convolve_nhwc(x, cotangent, (dilation,) * 2, padding, None, (stride,) * 2)
    return gradient.transpose(1, 2, 0, 3)


def _compute_direct_gradients(
    x: Array, kernel: Array, cotangent: Array, stride: int, dilation: int
) -> tuple[Array, Array]:
    return (
        _compute_input_gradient(kernel, x.shape[1:3], stride, dilation, cotangent),
        _compute_kernel_gradient(x, len(kernel), stride, dilation, cotangent),
    )


class _Algorithm(NamedTuple):
    convolve: Callable[[Array, Array], Array]
    compute_gradients: Callable[[Array, Array, Array], tuple[Array, Array]]
    """Maps the input, the kernel and the cotangent to the gradients of the first two."""


def _select_cpu_algorithm(x: Array, kernel: Array, stride: int, dilation: int) -> _Algorithm:
    if kernel.shape[2] < x.shape[-1]:
        return _Algorithm(
            partial(depthwise.convolve, stride=stride),
            partial(depthwise.compute_gradients, stride=stride),
        )
    if winograd.is_profitable(x, kernel, stride, dilation):
        return _Algorithm(winograd.convolve, winograd.compute_gradients)
    return _Algorithm(
        partial(_convolve, stride=stride, dilation=dilation),
        partial(_compute_direct_gradients, stride=stride, dilation=dilation),
    )


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _convolve_on_cpu(x: Array, kernel: Array, stride: int, dilation: int) -> Array:
    return _select_cpu_algorithm(x, kernel, stride, dilation).convolve(x, kernel)


@_convolve_on_cpu.defjvp
def _compute_jvp_on_cpu(
    stride: int, dilation: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Define the tangent as the transpose of the gradients, which reverse mode transposes back.

    JAX's own gradient permutes the dimension numbers. Inside a loop or a branch, XLA's CPU back
    end runs such a convolution 50 times slower than one whose operands are transposed first.
    """
    y = _convolve_on_cpu(*primals, stride, dilation)
    output_type = jax.typeof(y)
    algorithm = _select_cpu_algorithm(*primals, stride, dilation)

    # The checkpoint keeps only the primals for the backward pass, and not their transformed copies.
    @jax.checkpoint
    def compute_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Array:
        compute_gradients = partial(algorithm.compute_gradients, *primals)
        return jax.linear_transpose(compute_gradients, output_type)(tangents)[0]

    return y, compute_tangent(primals, tangents)


@partial(jax.jit, static_argnums=(3, 4, 5))
def _convolve_by_platform(
    x: Array, kernel: Array, scale: Array | None, stride: int, dilation: int, groups: int
) -> Array:
    def convolve_on_cpu(x: Array, kernel: Array, scale: Array | None) -> Array:
        """Scale the output, which fuses with what follows. Scaling the kernel would copy it."""
        kernel = kernel.astype(x.dtype)
        is_depthwise = groups == x.shape[-1] == kernel.shape[-1] and dilation == 1
        if groups > 1 and not is_depthwise:
            y = _convolve(x, kernel, stride, dilation, groups)
        elif len(kernel) == 1 and groups == 1:
            y = _convolve_pointwise(x, kernel, stride)
        else:
            y = _convolve_on_cpu(x, kernel, stride, dilation)
        return y if scale is None else (y * scale).astype(x.dtype)

    def convolve_default(x: Array, kernel: Array, scale: Array | None) -> Array:
        """Scale the kernel, so that a GPU fuses the convolution with a following bias and ReLU."""
        kernel = kernel if scale is None else kernel * scale
        return _convolve(x, kernel.astype(x.dtype), stride, dilation, groups)

    return jax.lax.platform_dependent(
        x, kernel, scale, cpu=convolve_on_cpu, default=convolve_default
    )
