"""Box coders: conversion between boxes and a head's regression outputs."""

import math

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ota_jax.geometry import boxes
from ota_jax.geometry.anchors import Anchors

SCALE_CLAMP = math.log(1000 / 16)
"""The upper bound of a log-scale delta, which keeps `exp` finite."""
MIN_BOX_SIDE = 1e-3


def decode_distances(distances: Float[Array, "*n anchors 4"], anchors: Anchors) -> Array:
    """Return `xyxy` boxes from (left, top, right, bottom) distances to the anchor, in strides."""
    offsets = distances * anchors.strides[:, None]
    top_left = anchors.points - offsets[..., :2]
    bottom_right = anchors.points + offsets[..., 2:]
    return jnp.concatenate([top_left, bottom_right], axis=-1)


def decode_deltas(deltas: Float[Array, "*#n 4"], reference: Float[Array, "*#n 4"]) -> Array:
    """Return `xyxy` boxes from R-CNN's (dx, dy, log dw, log dh), relative to `reference`."""
    center, size = jnp.split(boxes.to_cxcywh(reference), 2, axis=-1)
    scale = jnp.exp(jnp.minimum(deltas[..., 2:], SCALE_CLAMP))
    return boxes.from_cxcywh(jnp.concatenate([center + deltas[..., :2] * size, scale * size], -1))


def encode_deltas(corners: Float[Array, "*#n 4"], reference: Float[Array, "*#n 4"]) -> Array:
    """Return the deltas that `decode_deltas` maps to the `xyxy` boxes `corners`."""
    center, size = jnp.split(boxes.to_cxcywh(corners), 2, axis=-1)
    reference_center, reference_size = jnp.split(boxes.to_cxcywh(reference), 2, axis=-1)
    size = jnp.maximum(size, MIN_BOX_SIDE)
    reference_size = jnp.maximum(reference_size, MIN_BOX_SIDE)
    shift = (center - reference_center) / reference_size
    return jnp.concatenate([shift, jnp.log(size / reference_size)], axis=-1)
