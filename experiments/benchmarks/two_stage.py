"""RF-DETR and D-FINE against transformers, and the matching of RF-DETR's step against PyTorch."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import scipy.optimize
import torch
from torchvision.ops import box_convert, generalized_box_iou

import ota_jax as oj
from experiments.benchmarks import peers, scenes, steps, two_stage_peers
from experiments.benchmarks.assignment import (
    ON_CPU,
    print_label_mismatches,
)
from experiments.benchmarks.timing import print_timings, time_fastest_thread_count, time_jax
from ota_jax.training.initialization import initialize_weights

SET_COUNT = 52
"""13 groups, each with its proposals and 3 decoder layers."""
QUERY_COUNT = 300


def make_query_sets(
    image_count: int, mean_objects: float, slots: int, size: tuple[int, int] = (512, 512)
) -> tuple[oj.Predictions, oj.Targets]:
    """Return `[images, sets, queries]` predictions, each a noisy copy of an object, and the targets."""
    rng = np.random.default_rng(0)
    predictions = []
    targets = []
    shape = SET_COUNT, QUERY_COUNT
    for count in scenes.compute_object_counts(image_count, mean_objects, slots):
        boxes, labels = scenes.sample_objects(rng, size, count)
        gt_index = rng.integers(0, count, shape)
        center, sides = np.split(np.asarray(oj.boxes.to_cxcywh(boxes))[gt_index], 2, axis=-1)
        center = center + sides * rng.normal(0, 0.3, center.shape)
        sides = sides * rng.lognormal(0, 0.3, sides.shape)
        logits = rng.standard_normal((*shape, scenes.CLASS_COUNT), np.float32) - 4
        logits += 3 * (labels[gt_index][..., None] == np.arange(scenes.CLASS_COUNT))
        predicted_boxes = oj.boxes.from_cxcywh(np.concatenate([center, sides], axis=-1))
        predictions.append(oj.Predictions(predicted_boxes, logits))
        targets.append(oj.Targets.pad(boxes, labels, slots=slots, image_size=size))
    return scenes.stack_trees(predictions), scenes.stack_trees(targets)


def _match_with_torch(
    logits: torch.Tensor, boxes: torch.Tensor, labels: torch.Tensor, gt_boxes: torch.Tensor
) -> np.ndarray:
    """Match all sets of one image. Boxes are normalized `cxcywh`, and only needed classes are read."""
    score = logits[:, labels].sigmoid()
    class_cost = (
        0.75 * score**2 * (1 - score + 1e-8).log() - 0.25 * (1 - score) ** 2 * (score + 1e-8).log()
    )
    giou = generalized_box_iou(*(box_convert(x, "cxcywh", "xyxy") for x in (boxes, gt_boxes)))
    cost = 2 * class_cost + 5 * torch.cdist(boxes, gt_boxes, p=1) - 2 * giou
    gt_index = np.full((SET_COUNT, QUERY_COUNT), -1)
    for row, matrix in zip(
        gt_index, cost.view(SET_COUNT, QUERY_COUNT, -1).cpu().numpy(), strict=True
    ):
        queries, objects = scipy.optimize.linear_sum_assignment(matrix)
        row[queries] = objects
    return gt_index


def build_torch_matcher(
    predictions: oj.Predictions, targets: oj.Targets
) -> Callable[[], list[np.ndarray]]:
    """Return a function that matches the sets of each image with PyTorch's costs and SciPy."""
    scale = oj.boxes.extent(targets.image_size[0])
    images = [
        [
            peers.to_tensor(predictions.class_logits[image]).flatten(0, 1),
            peers.to_tensor(oj.boxes.to_cxcywh(predictions.boxes[image] / scale)).flatten(0, 1),
            peers.to_tensor(targets.labels[image][valid]).long(),
            peers.to_tensor(oj.boxes.to_cxcywh(targets.boxes[image][valid] / scale)),
        ]
        for image, valid in enumerate(targets.valid)
    ]
    return lambda: list(itertools.starmap(_match_with_torch, images))


def match_sets(predictions: oj.Predictions, targets: oj.Targets) -> jax.Array:
    """Return the `gt_index` of `[images, sets, queries]` predictions."""
    return jax.vmap(jax.vmap(oj.Hungarian.dense(), (0, None)))(predictions, targets).gt_index


def benchmark_groups() -> None:
    """Time the costs and matchings of RF-DETR's step against PyTorch's costs with SciPy."""
    image_count = 4 if ON_CPU else 16
    for mean_objects, slots in (7, 100), (60, 200):
        predictions, targets = make_query_sets(image_count, mean_objects, slots)
        match_images = build_torch_matcher(predictions, targets)
        timings = [
            time_jax("ours", match_sets, predictions, targets),
            time_fastest_thread_count("PyTorch's costs, then SciPy", match_images),
        ]
        print_timings(
            f"{image_count} images, {SET_COUNT} sets of {QUERY_COUNT} queries, "
            f"{targets.valid.sum() / image_count:.0f} objects in {slots} slots",
            timings,
        )
        print_label_mismatches(jax.jit(match_sets)(predictions, targets), match_images())


def _compare_with_transformers(name: str, build_network: Callable[[Any], Any]) -> None:
    batch_size = 2 if ON_CPU else 16
    recipe = oj.recipe(name).set("batch_size", batch_size).set("average", None)
    detector = recipe.detector
    size = detector.resize.get_padded_size((1, 1))
    batch = steps.make_random_batch(size, batch_size)
    network = build_network(detector).to(peers.DEVICE)
    torch_step = partial(peers.build_detr_step(network), two_stage_peers.to_inputs(detector, batch))
    timings = [
        steps.time_train_step(recipe, itertools.repeat(batch)),
        steps.time_torch_step("transformers", torch_step),
    ]
    title = f"{name} training step: batch {batch_size}, {size[0]} x {size[1]}"
    steps.print_step_timings(title, timings, torch_step)
    steps.compare_inference(
        detector,
        initialize_weights(recipe.set("init", None), [], print),
        np.asarray(steps.make_random_batch(size, 1 if ON_CPU else 32).images),
        lambda pixels: network.eval()(pixels).logits.sigmoid().flatten(1).topk(100),
    )


def benchmark_rf_detr() -> None:
    """Time RF-DETR-N's training step and inference against transformers."""
    _compare_with_transformers("rf-detr-nano", two_stage_peers.build_rf_detr)


def benchmark_d_fine() -> None:
    """Time D-FINE-N's training step and inference against transformers."""
    _compare_with_transformers("d-fine-n", two_stage_peers.build_d_fine)
