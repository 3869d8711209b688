"""Charts of evaluation metrics, training runs and datasets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ota_jax.plots.figures import Figure, create_subplots
from ota_jax.plots.overlay import COLORS

MAX_CLASSES = 21
"""The maximum number of classes that stays legible in one chart."""
_LINE_STYLES = ("-", "--", ":")
_CURVE_LABELS = {"AP": "validation mAP", "loss": "loss", "positives": "positives per object"}

type MetricsLog = Sequence[Mapping[str, Any]]
"""The entries of one run's `metrics.jsonl`."""


def _get_line_style(index: int) -> dict[str, Any]:
    cycle, color_index = divmod(index, len(COLORS))
    return {"color": COLORS[color_index], "ls": _LINE_STYLES[cycle % len(_LINE_STYLES)]}


def _format_label(text: str) -> str:
    """Truncate `text` and escape Matplotlib's math delimiter."""
    return text[:24].replace("$", r"\$")


def _add_legend(figure: Figure, axes: Axes, names: Sequence[str]) -> None:
    labels = [_format_label(name) for name in names]
    figure.legend(axes.lines, labels, loc="outside right upper", frameon=False, fontsize=8)


def plot_precision_recall(curves: Mapping[str, np.ndarray]) -> Figure:
    """Plot the mean precision-recall curve and those of the first `MAX_CLASSES` classes.

    Args:
        curves: The precision at 101 recall thresholds, by class name.
    """
    figure, (axes,) = create_subplots(1, size=(7.5, 4.5))
    recall = np.linspace(0, 1, 101)
    class_names = list(curves)[:MAX_CLASSES]
    mean_precision = np.mean(list(curves.values()), axis=0) if curves else np.zeros_like(recall)
    axes.plot(recall, mean_precision, c="black", lw=2.5, zorder=3)
    for index, name in enumerate(class_names):
        axes.plot(recall, curves[name], lw=1.2, **_get_line_style(index))
    axes.set(xlabel="recall", ylabel="precision at IoU 0.5", xlim=(0, 1), ylim=(0, 1.02))
    _add_legend(figure, axes, ["all classes", *class_names])
    return figure


def plot_confusion_matrix(
    confusion: Counter[tuple[int, int]], class_names: Sequence[str]
) -> Figure:
    """Plot the confusion matrix of the `MAX_CLASSES` most frequent classes.

    Args:
        confusion: Counts by (ground-truth label, predicted label). The label -1 is background.
        class_names: The name of each label.
    """
    shifted_gt_labels = [gt_label + 1 for gt_label, _ in confusion]
    gt_counts = np.bincount(shifted_gt_labels, list(confusion.values()), len(class_names) + 1)[1:]
    frequent_labels = np.argsort(-gt_counts, kind="stable")[:MAX_CLASSES]
    labels = [*np.sort(frequent_labels).tolist(), -1]
    counts = np.array([[confusion[row, column] for column in labels] for row in labels])
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    side = 3.5 + 0.25 * len(labels)
    figure, (axes,) = create_subplots(1, size=(side, side))
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts).tolist():
        text = str(counts[row, column])
        text_color = "white" if fractions[row, column] > 0.6 else "black"
        axes.text(column, row, text, ha="center", va="center", color=text_color, size=8)
    names = [*class_names, "(none)"]
    tick_labels = [_format_label(names[label]) for label in labels]
    ticks = range(len(labels))
    axes.set_xticks(ticks, tick_labels, rotation=60, ha="right", rotation_mode="anchor")
    axes.set_yticks(ticks, tick_labels)
    axes.set(xlabel="predicted", ylabel="ground truth")
    return figure


def plot_learning_curves(logs_by_name: Mapping[str, Sequence[MetricsLog]]) -> Figure:
    """Plot each group's mean over its runs, with a band from the minimum to the maximum.

    Args:
        logs_by_name: The logs of each group's runs. Only steps that all of them logged are used.
    """
    figure, all_axes = create_subplots(3, size=(4.6, 3.4))
    for axes, (metric, label) in zip(all_axes, _CURVE_LABELS.items(), strict=True):
        for index, logs in enumerate(logs_by_name.values()):
            curves = [
                {entry["step"]: entry[metric] for entry in log if metric in entry} for log in logs
            ]
            steps = sorted(set.intersection(*map(set, curves)))
            values = np.array([[curve[step] for step in steps] for curve in curves], float)
            style = _get_line_style(index)
            axes.plot(steps, values.mean(axis=0), marker="o" if metric == "AP" else "", **style)
            axes.fill_between(
                steps, values.min(axis=0), values.max(axis=0), color=style["color"], alpha=0.2, lw=0
            )
        axes.set(xlabel="step", ylabel=label)
    _add_legend(figure, all_axes[0], list(logs_by_name))
    return figure


def plot_dataset_summary(
    class_counts: Mapping[str, int], box_sizes: np.ndarray, objects_per_image: np.ndarray
) -> Figure:
    """Plot the distributions of classes, box sizes and object counts.

    Args:
        class_counts: The number of objects, by class name.
        box_sizes: The (width, height) of each box in pixels.
        objects_per_image: The number of objects in each image.
    """
    figure, (class_axes, size_axes, count_axes) = create_subplots(3, size=(4.6, 4))
    color = COLORS[4]

    names = sorted(class_counts, key=lambda name: -class_counts[name])[:MAX_CLASSES][::-1]
    class_axes.barh(range(len(names)), [class_counts[name] for name in names], color=color)
    class_axes.set_yticks(range(len(names)), [_format_label(name) for name in names])
    class_axes.set(xlabel="objects")

    sampled_sizes = box_sizes[:: len(box_sizes) // 5000 + 1]
    size_axes.scatter(*sampled_sizes.T, s=6, alpha=0.4, color=color, lw=0)
    size_axes.set(xlabel="box width, px", ylabel="box height, px")

    bin_count = int(np.clip(objects_per_image.max(initial=0), 1, 40))
    count_axes.hist(objects_per_image, bins=bin_count, color=color)
    count_axes.set(xlabel="objects per image", ylabel="images")
    return figure
