"""Per-level heat maps of the prior, the costs and the transport plan, and Sinkhorn convergence."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from ota_jax.assignment.candidates import AllAnchors, Prior, as_dense
from ota_jax.assignment.costs import Cost
from ota_jax.assignment.geometries import Geometry
from ota_jax.assignment.methods.ota import OTA
from ota_jax.assignment.pairs import Pairs
from ota_jax.assignment.scene import make_scene
from ota_jax.assignment.structures import Scene
from ota_jax.errors import require
from ota_jax.plots.figures import (
    Figure,
    compute_subplot_size,
    create_subplots,
    draw_background,
    draw_boxes,
)
from ota_jax.plots.overlay import COLORS
from ota_jax.solvers.transport.base import Plan
from ota_jax.solvers.transport.sinkhorn import Sinkhorn


def _plot_heat_maps(
    scene: Scene,
    values_by_name: Mapping[str, np.ndarray],
    image: ArrayLike | None,
    gt_indices: np.ndarray,
    is_cost: bool = False,
    is_count: bool = False,
) -> Figure:
    """Plot one row per array of per-anchor values and one column per level. NaN is transparent."""
    scene = jax.device_get(scene)
    anchors = scene.anchors
    colormap = "viridis_r" if is_cost else "viridis"
    best_of = np.fmin if is_cost else np.fmax
    # Clip costs, since a few outliers would otherwise take up the whole color scale.
    max_percentile = 90 if is_cost else 100
    column_count = max(len(anchors.levels), 1)
    figure, all_axes = create_subplots(
        len(values_by_name) * column_count, column_count, compute_subplot_size(scene.targets, 3.2)
    )
    for row, (name, values) in enumerate(values_by_name.items()):
        row_axes = all_axes[row * column_count : (row + 1) * column_count]
        finite_values = values[np.isfinite(values)]
        norm = Normalize(0, 1)
        if len(finite_values):
            norm = Normalize(*np.percentile(finite_values, [0, max_percentile]))
        for axes, level in zip(row_axes, anchors.levels or [None], strict=True):
            draw_background(axes, scene.targets, image, f"stride {level.stride:g}" if level else "")
            if level is None:
                axes.scatter(*np.asarray(anchors.points).T, c=values, cmap=colormap, norm=norm)
            else:
                cells = values[level.start : level.stop].reshape(level.rows, level.columns, -1)
                x_edges = (np.arange(level.columns + 1) + anchors.offset - 0.5) * level.stride
                y_edges = (np.arange(level.rows + 1) + anchors.offset - 0.5) * level.stride
                cell_values = best_of.reduce(cells, axis=2)
                axes.pcolormesh(x_edges, y_edges, cell_values, cmap=colormap, norm=norm, alpha=0.9)
            draw_boxes(axes, scene.targets.boxes[gt_indices], "white", gt_indices)
        ticks = MaxNLocator("auto", integer=True, min_n_ticks=1) if is_count else None
        figure.colorbar(
            row_axes[0].collections[0], ax=row_axes, label=name, ticks=ticks, shrink=0.8, pad=0.01
        )
    return figure


def _select_gt_indices(scene: Scene, slot: int | None) -> np.ndarray:
    return np.flatnonzero(scene.targets.valid) if slot is None else np.array([slot])


@jax.jit
def _compute_candidate_mask(
    scene: Scene, rule: Prior, gt_indices: Array, geometry: Geometry | None
) -> Array:
    return as_dense(rule.replace(penalty=np.inf)(scene, geometry))[gt_indices]


def prior(
    scene: Scene,
    rule: Prior,
    image: ArrayLike | None = None,
    slot: int | None = None,
    geometry: Geometry | None = None,
) -> Figure:
    """Plot the number of ground-truth boxes that each anchor is a candidate for.

    Args:
        scene: The predictions, ground truth and anchors of one image.
        rule: The prior that selects the candidates.
        image: An RGB background image.
        slot: The index of one ground-truth box to plot, or None for all.
        geometry: Defines the prior's containment test. None selects axis-aligned boxes.
    """
    scene = make_scene(*scene)
    gt_indices = _select_gt_indices(scene, slot)
    counts = np.asarray(_compute_candidate_mask(scene, rule, gt_indices, geometry)).sum(axis=0)
    values_by_name = {"ground-truth count": np.where(counts, counts, np.nan)}
    return _plot_heat_maps(scene, values_by_name, image, gt_indices, is_count=True)


@jax.jit
def _compute_terms_at_min_cost(
    scene: Scene, rule: Prior, terms: tuple[Cost, ...], gt_indices: Array, geometry: Geometry | None
) -> Array:
    """Return `[terms, anchors]` costs, each for the ground truth that minimizes the last term."""
    values = jnp.stack(
        [term(Pairs.all(scene).with_geometry(geometry))[gt_indices] for term in terms]
    )
    values = jnp.where(_compute_candidate_mask(scene, rule, gt_indices, geometry), values, jnp.nan)
    best_gt_index = jnp.nan_to_num(values[-1], nan=jnp.inf).argmin(axis=0)
    return jnp.take_along_axis(values, best_gt_index[None, None], axis=1)[:, 0]


def costs(
    scene: Scene, assigner: Any, image: ArrayLike | None = None, slot: int | None = None
) -> Figure:
    """Plot each cost term and the total, for each candidate's minimum-cost ground truth.

    Args:
        scene: The predictions, ground truth and anchors of one image, with at least one object.
        assigner: An assigner with a `cost`. Its `prior`, if any, selects the candidates.
        image: An RGB background image.
        slot: The index of one ground-truth box to plot, or None for all.
    """
    scene = make_scene(*scene)
    gt_indices = _select_gt_indices(scene, slot)
    require(len(gt_indices), "Plotting costs requires a ground-truth box, but the scene has none.")
    rule = getattr(assigner, "prior", None) or AllAnchors()
    terms = {type(term).__name__: term for term in assigner.cost.terms} | {"total": assigner.cost}
    geometry = getattr(assigner, "geometry", None)
    values = np.asarray(
        _compute_terms_at_min_cost(scene, rule, tuple(terms.values()), gt_indices, geometry)
    )
    values_by_name = dict(zip(terms, values, strict=True))
    return _plot_heat_maps(scene, values_by_name, image, gt_indices, is_cost=True)


def plan(
    scene: Scene, transport: Plan, image: ArrayLike | None = None, slot: int | None = None
) -> Figure:
    """Plot the foreground mass that a transport plan gives each anchor.

    Args:
        scene: The predictions, ground truth and anchors of one image.
        transport: The transport plan for `scene`. Masses up to 0.005 are transparent.
        image: An RGB background image.
        slot: The index of one ground-truth box to plot, or None for all.
    """
    scene = make_scene(*scene)
    gt_indices = _select_gt_indices(scene, slot)
    mass = np.asarray(transport.dense())[gt_indices].sum(axis=0)
    return _plot_heat_maps(scene, {"mass": np.where(mass > 0.005, mass, np.nan)}, image, gt_indices)


def convergence(
    scene: Scene, assigner: OTA = OTA(), rounds: Sequence[int] = (1, 3, 10, 50, 200)
) -> Figure:
    """Plot Sinkhorn's marginal error and the distance to the final plan, by iteration count.

    Args:
        scene: The predictions, ground truth and anchors of one image.
        assigner: The assigner. A solver other than Sinkhorn is replaced by `Sinkhorn()`.
        rounds: The iteration counts. The last one gives the final plan.
    """
    base_solver = assigner.solver if isinstance(assigner.solver, Sinkhorn) else Sinkhorn()
    plans = []
    for iteration_count in rounds:
        # As an array, the iteration count is traced, so the solver is compiled once.
        solver = base_solver.replace(
            rounds=np.array(iteration_count), gradient="unrolled", ott=None
        )
        plans.append(assigner.replace(solver=solver).plan(*scene))
    marginal_errors = [transport.marginal_error for transport in plans]
    masses = np.array([transport.mass for transport in plans])
    distances = np.abs(masses - masses[-1]).sum(axis=(1, 2)) / max(2 * masses[-1].sum(), 1)
    figure, (error_axes, distance_axes) = create_subplots(2, size=(4.5, 3))
    error_axes.loglog(rounds, marginal_errors, "o-", color=COLORS[4])
    error_axes.set(xlabel="iterations", ylabel="max anchor marginal error")
    distance_axes.semilogx(rounds, distances, "o-", color=COLORS[5])
    distance_axes.set(xlabel="iterations", ylabel=f"total variation to iteration {rounds[-1]}")
    return figure
