"""DETR's mask losses."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from ota_jax.assignment.class_costs import FocalCost


def compute_mask_losses(
    logits: Float[Array, "*n h w"], masks: Bool[Array, "*n height width"]
) -> tuple[Float[Array, "*n"], Float[Array, "*n"]]:
    """Compute the focal loss and the dice loss of each mask.

    Args:
        logits: Predicted mask logits, which are bilinearly resized to the shape of `masks`.
        masks: The ground-truth masks.

    Returns:
        The focal loss averaged over pixels, and the dice loss.
    """
    logits = jax.image.resize(logits, masks.shape, "linear", antialias=False)
    focal = FocalCost()
    # Negating the foreground logits lets one sigmoid and one softplus serve both target values.
    error_logits = jnp.where(masks, -logits, logits)
    class_weight = jnp.where(masks, focal.alpha / (1 - focal.alpha), 1)
    error = jax.nn.sigmoid(error_logits)
    pixel_axes = (-2, -1)
    false_negative = jnp.where(masks, error, 0).sum(axis=pixel_axes)
    false_positive = jnp.where(~masks, error, 0).sum(axis=pixel_axes)
    area = masks.sum(axis=pixel_axes)
    true_positive = area - false_negative
    dice_loss = 1 - (2 * true_positive + 1) / (2 * area - false_negative + false_positive + 1)
    focal_loss = (class_weight * focal.compute_negative_loss(error_logits)).mean(axis=pixel_axes)
    return focal_loss, dice_loss
