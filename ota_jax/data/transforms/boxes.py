"""Box transforms that accept both NumPy and JAX arrays, for the host and the device pipelines."""

import numpy as np
from jax import Array


def flip_boxes[T: (np.ndarray, Array)](boxes: T, image_width: T | np.float32) -> T:
    """Return the boxes of a horizontally flipped image.

    Args:
        boxes: `[..., 4]`, `xyxy` in pixels.
        image_width: The width of the image, a scalar.
    """
    xp = boxes.__array_namespace__()
    x1, y1, x2, y2 = (boxes[..., index] for index in range(4))
    return xp.stack([image_width - x2, y1, image_width - x1, y2], axis=-1)


def clip_boxes[T: (np.ndarray, Array)](boxes: T, image_extent: T) -> T:
    """Return the boxes clipped to the image.

    Args:
        boxes: `[..., 4]`, `xyxy` in pixels.
        image_extent: The (width, height) of the image.
    """
    xp = boxes.__array_namespace__()
    return boxes.clip(0, xp.tile(image_extent, 2))


def exceeds_min_side[T: (np.ndarray, Array)](boxes: T, min_side: float) -> T:
    """Return the mask of the boxes whose width and height are both greater than `min_side`.

    Args:
        boxes: `[..., 4]`, `xyxy` in pixels.
        min_side: The exclusive lower bound, in pixels.
    """
    xp = boxes.__array_namespace__()
    return xp.all(boxes[..., 2:] - boxes[..., :2] > min_side, axis=-1)
