"""An image with its annotations, and the geometric transforms that apply to both."""

from typing import NamedTuple, Self

import cv2
import numpy as np

from ota_jax.data import images
from ota_jax.data.transforms.boxes import clip_boxes, exceeds_min_side, flip_boxes
from ota_jax.geometry.resizing import Size


class Example(NamedTuple):
    """A decoded image with its annotations: the output of readers and input of augmentations."""

    image: np.ndarray
    """uint8 RGB, `[height, width, 3]`."""
    boxes: np.ndarray
    """`xyxy` in pixels."""
    labels: np.ndarray
    crowd: np.ndarray
    segments: np.ndarray | None = None
    """The object index of each pixel, or -1."""

    @property
    def size(self) -> Size:
        """(height, width)."""
        return self.image.shape[0], self.image.shape[1]

    def resize(self, size: Size) -> Self:
        """Return the resized example.

        Args:
            size: The new (height, width).
        """
        if size == self.size:
            return self
        segments = None if self.segments is None else images.resize_label_map(self.segments, size)
        return self._replace(
            image=images.resize_image(self.image, size),
            boxes=scale_boxes(self.boxes, self.size, size),
            segments=segments,
        )

    def flip_horizontally(self) -> Self:
        """Return the horizontally flipped example."""
        return self._replace(
            image=cv2.flip(self.image, 1),
            boxes=flip_boxes(self.boxes, np.float32(self.size[1])),
            segments=None if self.segments is None else cv2.flip(self.segments, 1),
        )

    def crop(self, top: int, left: int, size: Size) -> Self:
        """Return a crop. Boxes are translated but not clipped.

        Args:
            top: The first row of the crop.
            left: The first column of the crop.
            size: The (height, width) of the crop.
        """
        region = np.s_[top : top + size[0], left : left + size[1]]
        return self._replace(
            image=self.image[region],
            boxes=self.boxes - np.array([left, top, left, top], np.float32),
            segments=None if self.segments is None else self.segments[region],
        )

    def clip_boxes(self, min_side: float = 0.0) -> Self:
        """Clip the boxes to the image, and drop objects that are too small or have no pixels.

        Args:
            min_side: The exclusive lower bound on a clipped box's width and height, in pixels.
        """
        boxes = clip_boxes(self.boxes, np.array(self.size[::-1], np.float32))
        keep = exceeds_min_side(boxes, min_side)
        if self.segments is not None:
            keep &= np.bincount(self.segments.ravel() + 1, minlength=len(keep) + 1)[1:] > 0
        return self._replace(boxes=boxes).select(keep)

    def select(self, keep: np.ndarray) -> Self:
        """Return the example with a subset of its objects.

        Args:
            keep: A boolean mask over the objects.
        """
        if keep.all():
            return self
        # The extra last entry maps -1 to itself.
        new_indices = np.array([*np.where(keep, keep.cumsum() - 1, -1), -1], np.int16)
        return self._replace(
            boxes=self.boxes[keep],
            labels=self.labels[keep],
            crowd=self.crowd[keep],
            segments=None if self.segments is None else new_indices[self.segments],
        )


def scale_boxes(boxes: np.ndarray, old_size: Size, new_size: Size) -> np.ndarray:
    """Return the float32 boxes of a resized image.

    Args:
        boxes: `xyxy` in pixels.
        old_size: The (height, width) that `boxes` refers to.
        new_size: The (height, width) after resizing.
    """
    return (boxes * np.tile(np.divide(new_size, old_size)[::-1], 2)).astype(np.float32)
