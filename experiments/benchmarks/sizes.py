"""The headline comparisons, on image sizes, batches and object counts that are drawn at random."""

import importlib.util
import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

import ota_jax as oj
from experiments.benchmarks import (
    assignment,
    mmdetection,
    peers,
    scenes,
    steps,
    tiles,
    transport,
    two_stage,
)
from experiments.benchmarks.timing import (
    Timing,
    print_row,
    time_call,
    time_fastest_thread_count,
    time_jax,
)

SEED = 2027

type DenseBatch = tuple[oj.Predictions, oj.Targets, oj.Anchors]


class Comparison(NamedTuple):
    """Our timing, and that of the fastest peer, on one drawn input."""

    description: str
    timing: Timing
    peer_seconds: float


def _draw_mean_objects(rng: np.random.Generator) -> float:
    """Draw from 3 to 60, log-uniformly."""
    return np.exp(rng.uniform(np.log(3), np.log(60)))


def _draw_batch(
    rng: np.random.Generator, strides: tuple[int, ...], max_image_count: int
) -> DenseBatch:
    """Draw sides of 320 to 1,024 px."""
    height, width = (32 * rng.integers(10, 33, 2)).tolist()
    image_count = int(rng.integers(2, max_image_count + 1))
    mean_objects = _draw_mean_objects(rng)
    slots = max(scenes.compute_object_counts(image_count, mean_objects, slots=300))
    anchors = oj.Anchors.grid((height, width), strides)
    batch = scenes.make_dense_batch(
        anchors, (height, width), image_count, mean_objects, max(slots, 100), seed=SEED
    )
    return *batch, anchors


def _time_peer(call: Callable[[], object]) -> float:
    return time_fastest_thread_count("", call, measure_memory=False).seconds


def _time_assigner(name: str, batch: DenseBatch, peer_seconds: float) -> Comparison:
    predictions, targets, anchors = batch
    assign = assignment.vectorize_assigner(oj.ASSIGNERS[name], anchors)
    timing = time_jax(name, assign, predictions, targets)
    return Comparison(assignment.describe_batch(targets, anchors), timing, peer_seconds)


def _compare_assigner(
    name: str, build_peer: Callable[..., Callable[[], object]], rng: np.random.Generator
) -> Comparison:
    batch = _draw_batch(rng, (8, 16, 32), max_image_count=16)
    return _time_assigner(name, batch, _time_peer(build_peer(*batch)))


def _compare_ota(rng: np.random.Generator) -> Comparison:
    predictions, targets, anchors = batch = _draw_batch(rng, assignment.OTA_STRIDES, 4)
    port_seconds = _time_peer(assignment.build_torch_ota_assigner(*batch))
    assign_dense = jax.vmap(partial(assignment.assign_dense_ota, anchors))
    dense = time_jax("", assign_dense, predictions, targets)
    return _time_assigner("ota", batch, min(port_seconds, dense.seconds))


def _compare_sparse_transport(rng: np.random.Generator) -> Comparison:
    sizes = rng.integers((1, 20, 3000, 32), (5, 150, 20_000, 128)).tolist()
    solver_timing, *peer_timings = transport.time_entropic(
        transport.make_problems(*sizes), with_gradient=False
    )
    description = "{} problems of {} x {:,}, windows of {}".format(*sizes)
    return Comparison(
        description,
        solver_timing._replace(name="solve_transport"),
        min(timing.seconds for timing in peer_timings),
    )


def _compare_matching(rng: np.random.Generator) -> Comparison:
    problem_count = scenes.DECODER_LAYER_COUNT * int(rng.integers(2, 17))
    query_count = int(rng.integers(100, 901))
    cost, valid = scenes.make_matching_costs(
        problem_count, query_count, _draw_mean_objects(rng), slots=100, trained=True
    )
    return Comparison(
        f"{problem_count} problems, {query_count} queries, {valid.sum() / problem_count:.0f} objects",
        time_jax("linear_sum_assignment", oj.linear_sum_assignment, cost, valid),
        time_call("", assignment.build_scipy_matcher(cost, valid)).seconds,
    )


def _compare_query_groups(rng: np.random.Generator) -> Comparison:
    image_count = int(rng.integers(2, 9))
    predictions, targets = two_stage.make_query_sets(image_count, _draw_mean_objects(rng), 100)
    return Comparison(
        f"{image_count} images of 52 sets, {targets.valid.sum() / image_count:.0f} objects",
        time_jax("hungarian", two_stage.match_sets, predictions, targets),
        _time_peer(two_stage.build_torch_matcher(predictions, targets)),
    )


def _compare_yolox_step(rng: np.random.Generator) -> Comparison:
    image_count = int(rng.integers(2, 13))
    side = 32 * int(rng.integers(4, 13))
    batch = steps.make_random_batch((side, side), image_count, _draw_mean_objects(rng))
    recipe = oj.recipe("yolox-mini").set("batch_size", image_count)
    torch_step = partial(
        peers.build_yolox_step(peers.build_yolox(recipe.detector)),
        peers.to_tensor(batch.images).permute(0, 3, 1, 2).float().contiguous(),
        peers.to_label_rows(batch.targets),
    )
    return Comparison(
        f"{image_count} images of {side} px, {batch.targets.valid.sum() / image_count:.0f} objects",
        steps.time_train_step(recipe, itertools.repeat(batch))._replace(name="yolox-mini"),
        _time_peer(torch_step),
    )


def benchmark_sizes() -> None:
    """Repeat each comparison of the README on several drawn inputs."""
    draw_counts: dict[Callable[[np.random.Generator], Comparison], int] = {
        partial(_compare_assigner, "simota", assignment.build_yolox_assigner): 5,
        _compare_ota: 5,
        partial(
            _compare_assigner, "dynamic-soft-label", mmdetection.build_dynamic_soft_label_reference
        ): 3,
        _compare_sparse_transport: 3,
        _compare_matching: 3,
        _compare_query_groups: 3,
        _compare_yolox_step: 3,
    }
    if importlib.util.find_spec("ultralytics"):
        draw_counts[partial(_compare_assigner, "yolov8", tiles.build_ultralytics_assigner)] = 3
    else:
        print("\nUltralytics is not installed, so `yolov8` is not timed.")
    rng = np.random.default_rng(SEED)
    print("\n| | Input | Ours, ms | Peer, ms | Ratio | First call, s |\n|---|---|--:|--:|--:|--:|")
    for compare, draw_count in draw_counts.items():
        for _ in range(draw_count):
            description, timing, peer_seconds = compare(rng)
            print_row(
                f"`{timing.name}`",
                description,
                f"{timing.seconds * 1e3:.1f}",
                f"{peer_seconds * 1e3:.1f}",
                f"{peer_seconds / timing.seconds:.1f}",
                f"{timing.first_call_seconds:.1f}",
            )
