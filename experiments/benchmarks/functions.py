"""The public functions as a notebook calls them, without `jit`, on a small and a large input."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import ott  # noqa: F401  (imports are not timed)
import scipy.optimize
import torchvision

import ota_jax as oj
from experiments.benchmarks import scenes
from experiments.benchmarks.peers import to_tensor
from experiments.benchmarks.timing import print_row, time_call, time_torch
from ota_jax.data.generated import generate_dataset
from ota_jax.training.initialization import initialize_weights

type Case = tuple[str, Callable[[], Any], Callable[[], Any] | None]
"""A name, the call, and the reference implementation's call if there is one."""

SIZES = {"small": ((352, 480), 9), "large": ((1120, 1504), 90)}
"""The image size and the object object_count. Other inputs scale with the object object_count."""


def _list_assignment_cases(size: tuple[int, int], object_count: int) -> Iterator[Case]:
    scene = scenes.make_dense_scene(size, object_count, seed=7)
    gt_boxes = np.asarray(scene.targets.boxes)
    gt_labels = np.asarray(scene.targets.labels)
    pad = partial(oj.Targets.pad, gt_boxes, gt_labels, slots=3 * object_count, image_size=size)
    scene = scene._replace(targets=pad())
    yield "Anchors.grid", partial(oj.Anchors.grid, size), None
    yield "Targets.pad", pad, None
    for name, assigner in oj.ASSIGNERS.items():
        yield name, partial(assigner, *scene), None
    result = oj.OTA()(*scene)
    plan = partial(oj.OTA().plan, *scene)
    yield "OTA().plan", plan, None
    yield "Plan.dense", plan().dense, None
    yield "gradient of a plan", partial(jax.grad(_compute_transport_cost), *scene), None
    losses = {"yolox_loss": oj.yolox_loss, "FCOSLoss": oj.FCOSLoss(), "SetLoss": oj.SetLoss()}
    for name, loss in losses.items():
        yield name, lambda loss=loss: oj.total_loss(loss(scene, result)), None
    yield "plots.assignment", lambda: oj.plots.assignment(scene, result).to_png(), None
    yield "plots.costs", lambda: oj.plots.costs(scene, oj.OTA()).to_png(), None
    yield "plots.convergence", lambda: oj.plots.convergence(scene).to_png(), None
    yield from _list_geometry_cases(scene, object_count)


def _compute_transport_cost(*scene: Any) -> jax.Array:
    return oj.OTA().plan(*scene).cost


def _list_geometry_cases(scene: oj.Scene, object_count: int) -> Iterator[Case]:
    ops = torchvision.ops
    boxes = scene.predictions.boxes
    logits = scene.predictions.class_logits
    gt_boxes = scene.targets.boxes[:object_count]
    tensors = to_tensor(gt_boxes), to_tensor(boxes)
    yield (
        "boxes.iou",
        partial(oj.boxes.iou, gt_boxes[:, None], boxes),
        partial(ops.box_iou, *tensors),
    )
    reference_giou = partial(ops.generalized_box_iou, *tensors)
    yield "boxes.giou", partial(oj.boxes.giou, gt_boxes[:, None], boxes), reference_giou
    nms_inputs = boxes, jax.nn.sigmoid(logits.max(axis=1)), logits.argmax(axis=1)
    nms = partial(oj.non_maximum_suppression, *nms_inputs, threshold=0.65)
    reference_nms = partial(ops.batched_nms, *map(to_tensor, nms_inputs), 0.65)
    yield "non_maximum_suppression", nms, reference_nms
    cost = np.random.default_rng(7).random((5 * object_count, 10 * object_count), np.float32)
    solve = partial(oj.linear_sum_assignment, jax.device_put(cost))
    yield "linear_sum_assignment", solve, partial(scipy.optimize.linear_sum_assignment, cost)


def _list_model_cases(object_count: int, directory: str) -> Iterator[Case]:
    data = generate_dataset(20 * object_count, 7)
    recipe = oj.recipe("yolox-mini").resolve_for_dataset(data)
    path = f"{directory}/model.safetensors"
    model = oj.Model(recipe.detector, initialize_weights(recipe, [], print), data.classes)
    examples = [data[i] for i in range(len(data))]
    items = [(example.image, example.boxes, example.labels) for example in examples]
    yield "Dataset.from_source", partial(oj.Dataset.from_source, items, "abc"), None
    yield (
        "Model",
        partial(model, [example.image for example in examples[: object_count // 9]]),
        None,
    )
    yield "evaluate", lambda: oj.evaluate(model, data.hold_out()[1]).summary(), None
    yield "save", partial(oj.save, model, path), None
    yield "load", partial(oj.load, path), None
    yield "export", partial(oj.export, model, f"{directory}/model.jax"), None


def benchmark_functions() -> None:
    """Time the first and later calls of each public function."""
    rows: dict[str, list[str]] = {}
    for size, object_count in SIZES.values():
        with tempfile.TemporaryDirectory() as directory:
            cases = itertools.chain(
                _list_assignment_cases(size, object_count),
                _list_model_cases(object_count, directory),
            )
            for name, call, reference_call in cases:
                jax.clear_caches()
                timing = time_call(name, call, min_seconds=0.2)
                reference_cell = ""
                if reference_call is not None:
                    reference = time_torch(name, reference_call, measure_memory=False)
                    reference_cell = f"{reference.seconds * 1e3:.2f}"
                cells = [
                    f"{timing.first_call_seconds:.2f}",
                    f"{timing.seconds * 1e3:.2f}",
                    reference_cell,
                ]
                rows.setdefault(name, []).extend(cells)
    print("\n|", *(f"| {size}: first call, s | ms | peer, ms" for size in SIZES), "|")
    print("|---|" + "--:|" * 6)
    for name, cells in rows.items():
        print_row(f"`{name}`", *cells)
