"""Functions of logits, in forms that XLA fuses."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ota_jax.core.dtypes import promote_to_float32


@jax.custom_jvp
def compute_sigmoid_and_softplus(logits: Array) -> tuple[Array, Array]:
    """Return both from one exponential, which XLA also shares with the call on `-logits`."""
    exponential = jnp.exp(-jnp.abs(logits))
    sigmoid = jnp.where(logits < 0, exponential, 1) * (1 / (1 + exponential))
    return sigmoid, jnp.maximum(logits, 0) + jnp.log1p(exponential)


@compute_sigmoid_and_softplus.defjvp
def _compute_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    sigmoid, softplus = compute_sigmoid_and_softplus(*primals)
    softplus_tangent = sigmoid * tangents[0]
    return (sigmoid, softplus), ((1 - sigmoid) * softplus_tangent, softplus_tangent)


def select_class_logits(
    class_logits: Float[Array, "anchors classes"], labels: Int[Array, " anchors"]
) -> Float[Array, " anchors"]:
    """Select one class logit per anchor, promoted to float32.

    Args:
        class_logits: The logits of all classes.
        labels: The class to select for each anchor. An out-of-range label gives 0.
    """
    # The gradient of a mask, unlike that of a gather, fuses with the rest of the class loss.
    one_hot = labels[:, None] == jnp.arange(class_logits.shape[1])
    return jnp.where(one_hot, promote_to_float32(class_logits), 0).sum(axis=1)
