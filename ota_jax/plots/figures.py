"""The figure class and the drawing primitives of all plots."""

import io
import math
import warnings
from collections.abc import Iterable

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure as BaseFigure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from numpy.typing import ArrayLike

from ota_jax.assignment.structures import Targets
from ota_jax.plots.overlay import COLORS

LEVEL_MARKERS = "osD^vP"
"""One marker per pyramid level."""
MAX_CAPTIONS = 60
TEXT_STROKE = patheffects.withStroke(linewidth=1.5, foreground="black")


class Figure(BaseFigure):
    """A figure that does not use pyplot, and therefore has no global state."""

    def to_png(self) -> bytes:
        """Return the figure encoded as PNG."""
        buffer = io.BytesIO()
        # Matplotlib warns once per missing glyph, and the user cannot act on the warning.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
            self.savefig(buffer, format="png")
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.to_png()


def create_subplots(
    count: int, max_columns: int = 4, size: tuple[float, float] = (4, 4)
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its axes in row-major order.

    Args:
        count: The number of subplots.
        max_columns: The maximum number of subplots per row.
        size: The (width, height) of each subplot in inches.
    """
    column_count = max(min(max_columns, count), 1)
    row_count = max(math.ceil(count / column_count), 1)
    layout = ConstrainedLayoutEngine(compress=True, h_pad=0.1)
    figure = Figure((size[0] * column_count, size[1] * row_count), dpi=110, layout=layout)
    return figure, [figure.add_subplot(row_count, column_count, i + 1) for i in range(count)]


def compute_subplot_size(targets: Targets, base_width: float) -> tuple[float, float]:
    """Return the (width, height) in inches of a subplot with an image and a title.

    Args:
        targets: The ground truth, which gives the aspect ratio and the object count.
        base_width: The width in inches. Crowded images are up to 1.8 times as wide.
    """
    image_height, image_width = np.asarray(targets.image_size)
    width = base_width * float(np.clip(np.sqrt(np.sum(targets.valid) / 15), 1, 1.8))
    return width, width * float(np.clip(image_height / image_width, 0.3, 1.6)) + 0.5


def draw_background(axes: Axes, targets: Targets, image: ArrayLike | None, title: str) -> None:
    """Draw an image in low-contrast grayscale, so that only the overlays have color.

    Args:
        axes: The axes to draw on.
        targets: The ground truth, whose `image_size` sets the axis limits.
        image: An RGB image, or None for a uniform background.
        title: The title of the axes.
    """
    height, width = np.asarray(targets.image_size)
    if image is None:
        grayscale = np.full((1, 1), 90.0)
        extent = (0, width, height, 0)
    else:
        grayscale = np.asarray(image).mean(axis=2)
        extent = (0, grayscale.shape[1], grayscale.shape[0], 0)
    axes.imshow(grayscale, cmap="gray", vmin=-60, vmax=640, extent=extent)
    axes.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])
    axes.set_title(title, fontsize=10, parse_math=False)


def choose_gt_colors(targets: Targets) -> np.ndarray:
    """Return a color for each slot of `targets`, chosen greedily so that neighbors differ."""
    boxes = np.nan_to_num(np.asarray(targets.boxes))
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    palette = [color for color in COLORS if color != "#0072B2"]
    color_indices: list[int] = []
    for center in centers:
        distances = np.hypot(*(centers[: len(color_indices)] - center).T)
        min_distance_by_color = np.full(len(palette), np.inf)
        np.minimum.at(min_distance_by_color, np.array(color_indices, int), distances)
        color_indices.append(int(min_distance_by_color.argmax()))
    return np.array([palette[index] for index in color_indices])


def draw_boxes(
    axes: Axes,
    boxes: ArrayLike,
    colors: str | np.ndarray,
    captions: Iterable[object] = (),
    line_style: str = "-",
) -> None:
    """Draw box outlines with captions in their top-left corners.

    Args:
        axes: The axes to draw on.
        boxes: `[n, 4]` or `[4]` corners in pixels.
        colors: One color for all boxes, or one per box.
        captions: One per box. They are omitted if there are more than `MAX_CAPTIONS` boxes.
        line_style: A Matplotlib line style.
    """
    corners = np.reshape(np.asarray(boxes), (-1, 4))[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    axes.add_collection(PolyCollection(list(corners), fc="none", ec=colors, ls=line_style, lw=1.2))
    if len(corners) > MAX_CAPTIONS:
        return
    text_colors = np.broadcast_to(colors, len(corners))
    for caption, corner, text_color in zip(captions, corners[:, 0], text_colors, strict=False):
        axes.annotate(
            str(caption),
            corner,
            (1.5, -1.5),
            textcoords="offset points",
            va="top",
            color=text_color,
            fontsize=8,
            fontweight="bold",
            path_effects=[TEXT_STROKE],
            parse_math=False,
        ).set_in_layout(False)
