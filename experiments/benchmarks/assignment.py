"""SimOTA, OTA and Hungarian matching against reference implementations."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from numpy.typing import ArrayLike
from ott.geometry.geometry import Geometry
from ott.solvers import linear

import ota_jax as oj
from experiments.benchmarks import scenes
from experiments.benchmarks.timing import (
    Timing,
    print_timings,
    time_call,
    time_fastest_thread_count,
    time_jax,
    time_torch,
)

ON_CPU = jax.default_backend() == "cpu"
BATCH_DIVISOR = 4 if ON_CPU else 1
"""Dense batches are a quarter of the size on a CPU."""
OTA_IMAGE_SIZE = (800, 1344)
OTA_STRIDES = (8, 16, 32, 64, 128)


def vectorize_assigner(assigner: oj.Assigner, anchors: oj.Anchors) -> Callable[..., jax.Array]:
    """Return a function from batched predictions and targets to `gt_index`."""
    return jax.vmap(lambda predictions, targets: assigner(predictions, targets, anchors).gt_index)


def describe_batch(targets: oj.Targets, anchors: oj.Anchors) -> str:
    """Return the sizes of a batch, for a table's title."""
    image_count, slots = targets.valid.shape
    mean_objects = targets.valid.sum() / image_count
    return (
        f"{image_count} images, {len(anchors):,} anchors, "
        f"{mean_objects:.0f} objects in {slots} slots"
    )


def print_label_mismatches(actual: ArrayLike, expected: ArrayLike) -> None:
    """Print the number of anchors whose `gt_index` differs."""
    expected = np.asarray(expected)
    mismatch_count = (np.asarray(actual) != expected).sum()
    print(f"\n{mismatch_count} labels differ, with {(expected >= 0).sum():,} positives.")


def build_yolox_assigner(
    predictions: oj.Predictions, targets: oj.Targets, anchors: oj.Anchors
) -> Callable[[], list[Any]]:
    """Return a function that calls YOLOX's assigner once per image, as its loss does."""
    from yolox.models import YoloxHead

    from experiments.benchmarks.peers import to_tensor

    head = YoloxHead(scenes.CLASS_COUNT, width=0.125)
    gt_counts = targets.valid.sum(axis=1).tolist()
    boxes = to_tensor(oj.boxes.to_cxcywh(predictions.boxes))
    gt_boxes = to_tensor(oj.boxes.to_cxcywh(targets.boxes))
    gt_labels = to_tensor(targets.labels)
    cells = to_tensor(anchors.points / anchors.strides[:, None] - 0.5)[None]
    grid = to_tensor(anchors.strides)[None], cells[..., 0], cells[..., 1]
    logits = (
        to_tensor(predictions.class_logits),
        to_tensor(predictions.objectness_logits)[..., None],
    )
    return lambda: [
        head.get_assignments(
            i, count, gt_boxes[i, :count], gt_labels[i, :count], boxes[i], *grid, *logits
        )
        for i, count in enumerate(gt_counts)
    ]


def benchmark_simota() -> None:
    """Compare SimOTA's time and labels with YOLOX's."""
    size = (640, 640)
    anchors = oj.Anchors.grid(size)
    cases = [("COCO-like", 64, 20, 120), ("crowded", 16, 150, 500)]
    for title, batch_size, mean_objects, slots in cases:
        image_count = batch_size // BATCH_DIVISOR
        predictions, targets = scenes.make_dense_batch(
            anchors, size, image_count, mean_objects, slots
        )
        assign_reference = build_yolox_assigner(predictions, targets, anchors)
        assign = vectorize_assigner(oj.SimOTA(), anchors)
        assign_paper = vectorize_assigner(oj.SimOTA.paper(), anchors)
        timings = [
            time_jax("`SimOTA()`", assign, predictions, targets),
            time_fastest_thread_count("YOLOX's own", assign_reference),
            time_jax("`SimOTA.paper()`", assign_paper, predictions, targets),
        ]
        print_timings(f"SimOTA, {title}: {describe_batch(targets, anchors)}", timings)
        expected = np.full((image_count, len(anchors)), -1)
        for row, (_, foreground, _, gt_index, _) in zip(expected, assign_reference(), strict=True):
            row[foreground.cpu()] = gt_index.cpu()
        print_label_mismatches(assign(predictions, targets), expected)


def _solve_dense_ota(
    anchors: oj.Anchors, predictions: oj.Predictions, targets: oj.Targets, iterations: int = 50
) -> jax.Array:
    """Return OTA's plan from ott-jax on the dense cost matrix, with non-candidates penalized."""
    ota = oj.OTA()
    scene = oj.Scene(predictions, targets, anchors)
    pairs = oj.Pairs.all(scene)
    is_candidate = oj.candidates.as_dense(ota.prior(scene))
    cost = jnp.pad(ota.cost(pairs) + 1e6 * ~is_candidate, ((0, 1), (0, 0)))
    k = ota.k(jax.lax.stop_gradient(pairs.iou), is_candidate) * targets.valid
    supply = jnp.append(k, len(anchors) - k.sum()) + 1e-8
    return linear.solve(
        Geometry(cost, epsilon=0.1),
        supply,
        jnp.ones(len(anchors)),
        implicit_diff=None,
        min_iterations=iterations,
        max_iterations=iterations,
        inner_iterations=iterations,
    ).matrix


def assign_dense_ota(
    anchors: oj.Anchors, predictions: oj.Predictions, targets: oj.Targets
) -> jax.Array:
    plan = _solve_dense_ota(anchors, predictions, targets)
    valid_rows = jnp.append(targets.valid, True)[:, None]
    best_row = jnp.where(valid_rows, plan / plan.max(axis=1, keepdims=True), -1).argmax(axis=0)
    return jnp.where(best_row == len(targets.valid), -1, best_row)


def build_torch_ota_assigner(
    predictions: oj.Predictions, targets: oj.Targets, anchors: oj.Anchors
) -> Callable[[], list[Any]]:
    from experiments.benchmarks import ota_port
    from experiments.benchmarks.peers import to_tensor

    points = to_tensor(anchors.points)
    strides = to_tensor(anchors.strides)
    all_boxes = to_tensor(predictions.boxes)
    all_logits = to_tensor(predictions.class_logits)
    inputs = list(zip(all_boxes, all_logits, ota_port.remove_padding(targets), strict=True))
    return lambda: [
        ota_port.assign_labels(points, strides, boxes, logits, ground_truth)[0]
        for boxes, logits, ground_truth in inputs
    ]


def benchmark_ota() -> None:
    """Compare OTA's time and labels with dense ott-jax and with the PyTorch port."""
    anchors = oj.Anchors.grid(OTA_IMAGE_SIZE, OTA_STRIDES, offset=0)
    cases = [("COCO-like", 16, 7, 100), ("crowded", 8, 100, 300)]
    for title, batch_size, mean_objects, slots in cases:
        predictions, targets = scenes.make_dense_batch(
            anchors, OTA_IMAGE_SIZE, batch_size // BATCH_DIVISOR, mean_objects, slots
        )
        assign = vectorize_assigner(oj.OTA(), anchors)
        assign_dense = jax.vmap(partial(assign_dense_ota, anchors))
        assign_torch = build_torch_ota_assigner(predictions, targets, anchors)
        timings = [
            time_jax("`OTA()`", assign, predictions, targets),
            time_jax("dense ott-jax", assign_dense, predictions, targets),
            time_torch("our PyTorch port", assign_torch),
        ]
        print_timings(f"OTA, {title}: {describe_batch(targets, anchors)}", timings)
        actual = assign(predictions, targets)
        print_label_mismatches(actual, jax.jit(assign_dense)(predictions, targets))
        print_label_mismatches(actual, [gt_index.cpu().numpy() for gt_index in assign_torch()])


def benchmark_gradient() -> None:
    """Time OTA's plan and its gradient against dense ott-jax."""
    anchors = oj.Anchors.grid(OTA_IMAGE_SIZE, OTA_STRIDES, offset=0)
    predictions, targets = scenes.make_dense_batch(
        anchors, OTA_IMAGE_SIZE, 8 // BATCH_DIVISOR, mean_objects=7, slots=100
    )

    def time_gradient(name: str, solve: Callable[..., jax.Array]) -> Timing:
        value_and_gradient = jax.value_and_grad(lambda *inputs: (solve(*inputs) ** 2).sum())
        return time_jax(name, jax.vmap(value_and_gradient), predictions, targets)

    def solve_sparse(mode: Literal["unrolled", "implicit"], *inputs: Any) -> jax.Array:
        return oj.OTA(solver=oj.Sinkhorn(gradient=mode)).plan(*inputs, anchors).mass

    def solve_dense(*inputs: Any) -> jax.Array:
        return _solve_dense_ota(anchors, *inputs)[:-1]

    timings = [
        time_gradient("`plan`, unrolled", partial(solve_sparse, "unrolled")),
        time_gradient("`plan`, implicit", partial(solve_sparse, "implicit")),
        time_gradient("dense ott-jax, unrolled", solve_dense),
    ]
    print_timings(f"OTA's plan and its gradient: {describe_batch(targets, anchors)}", timings)


def benchmark_matching() -> None:
    """Compare each `linear_sum_assignment` solver with SciPy, optax and PyTorch."""
    cases = [("COCO-like", 96, 100, 7, 100), ("crowded", 48, 900, 100, 300)]
    for title, problem_count, query_count, mean_objects, slots in cases:
        for stage in "untrained", "trained":
            cost, valid = scenes.make_matching_costs(
                problem_count, query_count, mean_objects, slots, trained=stage == "trained"
            )
            # optax takes minutes on the crowded problems.
            _compare_matchers(f"{title}, {stage}", cost, valid, include_optax=title != "crowded")


def build_scipy_matcher(
    cost: jax.Array, valid: jax.Array
) -> Callable[[], list[tuple[np.ndarray, np.ndarray]]]:
    """Return a function that calls SciPy on each problem, whose padding is already removed."""
    unpadded_costs = [
        matrix[mask] for matrix, mask in zip(np.asarray(cost), np.asarray(valid), strict=True)
    ]
    return lambda: list(map(scipy.optimize.linear_sum_assignment, unpadded_costs))


def _compare_matchers(title: str, cost: jax.Array, valid: jax.Array, include_optax: bool) -> None:
    solve_with_scipy = build_scipy_matcher(cost, valid)
    timings = [time_call("bare SciPy, unpadded", solve_with_scipy)]
    solvers = ["auto", "host", "device"]
    if not ON_CPU:
        solvers.append("kernel")
    for solver in solvers:
        solve = partial(oj.linear_sum_assignment, solver=solver)
        timings.append(time_jax(f'`"{solver}"`', solve, cost, valid))
    timings += _time_torch_matchers(cost, valid)
    if include_optax:
        solve_with_optax = jax.vmap(optax.assignment.hungarian_algorithm)
        timings.append(time_jax("optax, padded", solve_with_optax, cost))
    problem_count, slots, query_count = cost.shape
    print_timings(
        f"Matching, {title}: {problem_count} problems, {query_count} queries, "
        f"{valid.sum() / problem_count:.0f} objects in {slots} slots",
        timings,
    )
    actual = np.asarray(oj.linear_sum_assignment(cost, valid))[np.asarray(valid)]
    expected = np.concatenate([columns for _, columns in solve_with_scipy()])
    print(f"\n{(actual != expected).sum()} of {len(actual):,} matches differ from SciPy's.")


def _time_torch_matchers(cost: jax.Array, valid: jax.Array) -> list[Timing]:
    from experiments.benchmarks.peers import to_tensor

    gt_counts = valid.sum(axis=1).tolist()
    trimmed_cost = to_tensor(cost[:, : max(gt_counts)])

    def solve_on_host() -> object:
        problems = zip(trimmed_cost.cpu().numpy(), gt_counts, strict=True)
        columns = [
            scipy.optimize.linear_sum_assignment(rows[:count])[1] for rows, count in problems
        ]
        return to_tensor(np.concatenate(columns))

    calls = {"SciPy from PyTorch and back": solve_on_host}
    # On a CPU, torch-linear-assignment calls SciPy too. For CUDA it must be built from source.
    if not ON_CPU and importlib.util.find_spec("torch_linear_assignment"):
        from torch_linear_assignment import batch_linear_assignment

        calls["torch-linear-assignment"] = partial(batch_linear_assignment, trimmed_cost)
    elif not ON_CPU:
        print("\ntorch-linear-assignment is not installed, so it is not timed.")
    return [time_torch(name, call, measure_memory=False) for name, call in calls.items()]
