"""Plots of label assignments."""

import itertools
from collections.abc import Mapping

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from ota_jax.assignment.base import Assigner
from ota_jax.assignment.scene import make_scene
from ota_jax.assignment.structures import IGNORED, Assignment, Scene
from ota_jax.plots.figures import (
    LEVEL_MARKERS,
    Figure,
    choose_gt_colors,
    compute_subplot_size,
    create_subplots,
    draw_background,
    draw_boxes,
)
from ota_jax.plots.overlay import COLORS


def _get_level_slices(scene: Scene) -> dict[str, slice]:
    """Return the anchor range of each pyramid level, by legend label."""
    slices = {
        f"stride {level.stride:g}": slice(level.start, level.stop) for level in scene.anchors.levels
    }
    return slices or {"positive": slice(None)}


def _get_level_marker(level_index: int) -> str:
    return LEVEL_MARKERS[level_index % len(LEVEL_MARKERS)]


def draw_assignment(
    axes: Axes, scene: Scene, result: Assignment, image: ArrayLike | None, title: str
) -> None:
    """Draw an assignment on `axes`. The other arguments are those of `assignment`."""
    scene, result = jax.device_get((make_scene(*scene), result))
    targets = scene.targets
    points = scene.anchors.points
    gt_index = np.asarray(result.gt_index)
    colors = choose_gt_colors(targets)
    summary = (
        f"{(gt_index >= 0).sum()} positives, {result.ambiguous.sum()} ambiguous, "
        f"{result.unmatched.sum()} unmatched"
    )
    draw_background(axes, targets, image, f"{title}\n{summary}")
    matched_mask = targets.valid & ~result.unmatched
    for mask, line_style in (matched_mask, "-"), (result.unmatched, "--"):
        draw_boxes(axes, targets.boxes[mask], colors[mask], np.flatnonzero(mask), line_style)
    draw_boxes(axes, targets.boxes[targets.crowd], "white", itertools.repeat("crowd"), ":")
    axes.scatter(*points[gt_index == IGNORED].T, s=5, c="silver", marker="x", lw=0.4)
    # Levels can share a point, so coarser levels have larger markers and are drawn first.
    for level_index, level_slice in reversed(list(enumerate(_get_level_slices(scene).values()))):
        is_positive = gt_index[level_slice] >= 0
        positive_points = points[level_slice][is_positive]
        matched_gt_index = gt_index[level_slice][is_positive]
        point_colors = colors[matched_gt_index]
        gt_centers = targets.boxes[matched_gt_index].reshape(-1, 2, 2).mean(axis=1)
        center_lines = list(np.stack([positive_points, gt_centers], axis=1))
        axes.add_collection(LineCollection(center_lines, colors=point_colors, lw=0.5, alpha=0.6))
        axes.scatter(
            *positive_points.T,
            s=14 + 12 * level_index,
            c=point_colors,
            marker=_get_level_marker(level_index),
            ec="black",
            lw=0.4,
            zorder=3,
        )
    axes.scatter(*points[result.ambiguous].T, s=80, fc="none", ec="white", lw=0.9, zorder=4)


def add_legend(figure: Figure, scene: Scene) -> None:
    """Add the legend of `draw_assignment` below `figure`, with the pyramid levels of `scene`."""
    handles = [
        Line2D([], [], ls="", marker=_get_level_marker(level_index), label=name)
        for level_index, name in enumerate(_get_level_slices(make_scene(*scene)))
    ]
    handles += [
        Line2D([], [], ls="", marker="o", ms=9, mfc="none", label="ambiguous"),
        Line2D([], [], ls="", marker="x", label="ignored"),
        Line2D([], [], ls="--", label="unmatched"),
    ]
    for handle in handles:
        handle.set_color("dimgray")
    column_count = max(3, int(figure.get_figwidth() / 1.3))
    figure.legend(
        handles=handles, loc="outside lower center", ncols=column_count, frameon=False, fontsize=9
    )


def assignment(
    scene: Scene, result: Assignment, image: ArrayLike | None = None, title: str = ""
) -> Figure:
    """Plot the positive anchors of each ground-truth box by level. Ambiguous anchors are circled.

    Args:
        scene: The predictions, ground truth and anchors of one image.
        result: The assignment for `scene`.
        image: An RGB background image.
        title: The first line of the title.
    """
    figure, (axes,) = create_subplots(1, size=compute_subplot_size(scene.targets, 6.5))
    draw_assignment(axes, scene, result, image, title)
    add_legend(figure, scene)
    return figure


def side_by_side(
    scene: Scene, assigners: Mapping[str, Assigner], image: ArrayLike | None = None
) -> Figure:
    """Plot the assignments of several assigners on one image.

    Args:
        scene: The predictions, ground truth and anchors of one image.
        assigners: The assigners, by subplot title.
        image: An RGB background image.
    """
    max_columns = 2 if len(assigners) == 4 else 3
    size = compute_subplot_size(scene.targets, 4.5)
    figure, all_axes = create_subplots(len(assigners), max_columns, size)
    for axes, (name, assigner) in zip(all_axes, assigners.items(), strict=True):
        draw_assignment(axes, scene, assigner(*scene), image, name)
    add_legend(figure, scene)
    return figure


def positives(scene: Scene, result: Assignment) -> Figure:
    """Plot each ground-truth box's positive count, stacked by level, against its k.

    Args:
        scene: The predictions, ground truth and anchors of one image.
        result: The assignment for `scene`.
    """
    slots = np.flatnonzero(scene.targets.valid)
    gt_index = np.asarray(result.gt_index)
    width = float(np.clip(0.2 * len(slots) + 2, 6, 16))
    figure, (axes,) = create_subplots(1, size=(width, 3))
    cumulative_counts = np.zeros(len(slots))
    level_slices = _get_level_slices(make_scene(*scene))
    for level_index, (name, level_slice) in enumerate(level_slices.items()):
        counts = (gt_index[level_slice] == slots[:, None]).sum(axis=1)
        color = COLORS[level_index % len(COLORS)]
        axes.bar(slots, counts, bottom=cumulative_counts, color=color, label=name)
        cumulative_counts += counts
    k = np.asarray(result.k)[slots]
    axes.scatter(slots, k, c="black", marker="_", s=120, label="k", zorder=3)
    axes.set(xlabel="ground-truth index", ylabel="positives", ylim=(0, axes.get_ylim()[1] + 0.5))
    axes.set_xlim(slots.min(initial=0) - 0.6, slots.max(initial=0) + 0.6)
    axes.xaxis.set_major_locator(MaxNLocator(25, integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    figure.legend(loc="outside right upper", frameon=False)
    return figure
