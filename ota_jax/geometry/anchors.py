"""Anchor points and anchor boxes, on a feature pyramid or from proposals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from ota_jax.core.dtypes import promote_to_float32
from ota_jax.errors import require
from ota_jax.geometry.boxes import area, centers

DEFAULT_ANCHOR_SCALE = 8.0
"""The ratio of an anchor box's side to its stride, if only one of the two is given (as in ATSS)."""
MAX_ANCHORS = 50_000_000


class Level(NamedTuple):
    """One level of a feature pyramid."""

    start: int
    """The index of its first anchor."""
    rows: int
    columns: int
    stride: float
    anchors_per_cell: int

    @property
    def stop(self) -> int:
        """The index after its last anchor."""
        return self.start + self.rows * self.columns * self.anchors_per_cell


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Anchors:
    """A point, a stride and a box for each prediction.

    On a grid, finer levels come first, cells are row-major, and a cell's anchors are adjacent.
    """

    points: Float[Array, "anchors 2"]
    """(x, y) in pixels."""
    strides: Float[Array, " anchors"]
    """The stride of each anchor's level, in pixels."""
    boxes: Float[Array, "anchors 4"]
    """The `xyxy` anchor boxes."""
    levels: tuple[Level, ...] = field(default=(), metadata={"static": True})
    """Empty unless the anchors lie on a grid."""
    offset: float = field(default=0.0, metadata={"static": True})
    """The position of a point within its grid cell, in strides."""

    @classmethod
    def grid(
        cls,
        image_size: Sequence[int],
        strides: Sequence[int] = (8, 16, 32),
        offset: float = 0.5,
        *,
        scales: Sequence[float] = (DEFAULT_ANCHOR_SCALE,),
        ratios: Sequence[float] = (1.0,),
    ) -> Self:
        """Return the anchors of a feature pyramid, with `ceil(size / stride)` cells per axis.

        >>> Anchors.grid((64, 96), strides=(16, 32))
        Anchors(30: 4x6 at stride 16, 2x3 at stride 32)

        Args:
            image_size: (height, width) in pixels.
            strides: The stride of each level.
            offset: The position of the point within its cell, in strides.
            scales: The side of a square with the anchor box's area, in strides.
            ratios: Height / width. A cell has an anchor for each scale and, within it, each ratio.
        """
        require(len(image_size) == 2, f"image_size must be (height, width), got {image_size}.")
        arguments = dict(image_size=image_size, strides=strides, scales=scales, ratios=ratios)
        for name, values in arguments.items():
            require(len(values) and min(values) > 0, f"{name} must be above 0, got {values}.")
        cell_sizes = np.array(
            [(scale / ratio**0.5, scale * ratio**0.5) for scale in scales for ratio in ratios]
        )
        anchors_per_cell = len(cell_sizes)
        levels: list[Level] = []
        cell_points = []
        cell_strides = []
        for stride in map(float, strides):
            rows, columns = (math.ceil(side / stride) for side in image_size)
            start = levels[-1].stop if levels else 0
            levels.append(Level(start, rows, columns, stride, anchors_per_cell))
            require(
                levels[-1].stop <= MAX_ANCHORS,
                f"The limit is {MAX_ANCHORS:,} anchors, but image_size={image_size} has more.",
            )
            cells = np.indices((rows, columns))[::-1].reshape(2, -1).T
            cell_points.append((cells + offset) * stride)
            cell_strides.append(np.full(len(cells), stride))
        points = np.concatenate(cell_points).repeat(anchors_per_cell, axis=0)
        anchor_strides = np.concatenate(cell_strides).repeat(anchors_per_cell)
        cell_count = len(points) // anchors_per_cell
        half_sizes = np.tile(cell_sizes / 2, (cell_count, 1)) * anchor_strides[:, None]
        boxes = np.concatenate([points - half_sizes, points + half_sizes], axis=1)
        return cls(
            points=jax.device_put(points.astype(np.float32)),
            strides=jax.device_put(anchor_strides.astype(np.float32)),
            boxes=jax.device_put(boxes.astype(np.float32)),
            levels=tuple(levels),
            offset=float(offset),
        )

    @classmethod
    def from_boxes(cls, boxes: ArrayLike) -> Self:
        """Return anchors for proposals or any other boxes, with stride `sqrt(area) / 8`.

        Args:
            boxes: `xyxy` boxes of shape [anchors, 4].
        """
        boxes = promote_to_float32(boxes)
        require(boxes.shape[-1:] == (4,), f"boxes must have shape [anchors, 4], got {boxes.shape}.")
        return cls(centers(boxes), jnp.sqrt(area(boxes)) / DEFAULT_ANCHOR_SCALE, boxes)

    def __len__(self) -> int:
        return self.strides.shape[-1]

    def __repr__(self) -> str:
        levels = (
            f"{level.rows}x{level.columns} at stride {level.stride:g}" for level in self.levels
        )
        return f"Anchors({len(self)}: {', '.join(levels) or 'boxes'})"
