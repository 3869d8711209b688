"""Dynamic soft labels against MMDetection's assigner, and RFLA against a PyTorch port."""

import importlib
import importlib.metadata
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

import ota_jax as oj
from experiments.benchmarks import scenes
from experiments.benchmarks.assignment import (
    BATCH_DIVISOR,
    describe_batch,
    print_label_mismatches,
    vectorize_assigner,
)
from experiments.benchmarks.peers import to_tensor
from experiments.benchmarks.timing import print_timings, time_fastest_thread_count, time_jax
from ota_jax.assignment.methods.rfla import RESNET_RECEPTIVE_FIELDS

type Reference = Callable[[], list[torch.Tensor]]
"""Labels a batch, and returns each image's `gt_index`."""


def import_mmdetection(name: str) -> ModuleType:
    """Import one unmodified assigner or loss module of MMDetection, without MMCV and MMEngine.

    The packages' `__init__` modules need MMCV's compiled operators, so they are not executed.

    Args:
        name: The module name below `mmdet.models`.
    """
    root = Path(str(importlib.metadata.distribution("mmdet").locate_file("mmdet")))
    assigners = "models.task_modules.assigners"
    modules: dict[str, Any] = {}
    subpackages = ["utils", "structures", "structures.bbox", "models", "models.losses"]
    for subpackage in ["", *subpackages, "models.task_modules", assigners]:
        package = ModuleType(f"mmdet.{subpackage}".rstrip("."))
        package.__path__ = [str(root.joinpath(*subpackage.split(".")))]
        modules[package.__name__] = package
    registry = SimpleNamespace(register_module=lambda: lambda definition: definition)
    modules["mmdet.registry"] = SimpleNamespace(TASK_UTILS=registry, MODELS=registry)
    modules["mmengine.structures"] = SimpleNamespace(InstanceData=SimpleNamespace)
    modules["mmdet.utils"].ConfigType = dict
    with mock.patch.dict(sys.modules, modules):
        vars(modules["mmdet.structures.bbox"]).update(
            bbox_overlaps=importlib.import_module(
                "mmdet.structures.bbox.bbox_overlaps"
            ).bbox_overlaps,
            BaseBoxes=type("BaseBoxes", (), {}),
            get_box_tensor=lambda boxes: boxes,
        )
        calculators = importlib.import_module(f"mmdet.{assigners}.iou2d_calculator")
        registry.build = lambda config: getattr(calculators, config["type"])()
        return importlib.import_module(f"mmdet.models.{name}")


def _split_ground_truth(targets: oj.Targets) -> list[SimpleNamespace]:
    """Return each image's boxes and labels, without padding."""
    return [
        SimpleNamespace(bboxes=to_tensor(boxes[valid]), labels=to_tensor(labels[valid]).long())
        for boxes, labels, valid in zip(
            *map(np.asarray, (targets.boxes, targets.labels, targets.valid)), strict=True
        )
    ]


def build_dynamic_soft_label_reference(
    predictions: oj.Predictions, targets: oj.Targets, anchors: oj.Anchors
) -> Reference:
    """Return a function that calls MMDetection's assigner once per image, as RTMDet's head does."""
    module = import_mmdetection("task_modules.assigners.dynamic_soft_label_assigner")
    assigner = module.DynamicSoftLabelAssigner()
    priors = to_tensor(np.column_stack([anchors.points, anchors.strides, anchors.strides]))
    images = [
        (SimpleNamespace(bboxes=boxes, scores=logits, priors=priors), ground_truth)
        for boxes, logits, ground_truth in zip(
            to_tensor(predictions.boxes),
            to_tensor(predictions.class_logits),
            _split_ground_truth(targets),
            strict=True,
        )
    ]
    return lambda: [assigner.assign(*image).gt_inds - 1 for image in images]


def _score_receptive_fields(
    gt_boxes: torch.Tensor, points: torch.Tensor, sides: torch.Tensor
) -> torch.Tensor:
    """Return the `[gt, anchors]` scores 1 / (1 + KL) of square receptive fields."""
    x1, y1, x2, y2 = gt_boxes[:, None].unbind(dim=-1)
    divergence = -1.0
    for low, high, coordinate in ((x1, x2, points[:, 0]), (y1, y2, points[:, 1])):
        variance_ratio = (sides / (high - low)) ** 2
        squared_offset = ((low + high - 2 * coordinate) / (high - low)) ** 2
        divergence = divergence + (variance_ratio + squared_offset - variance_ratio.log()) / 2
    return 1 / (1 + divergence)


def _label_top_k(scores: torch.Tensor, k: int) -> torch.Tensor:
    """Return the highest ground-truth index that has each anchor in its top k, or -1."""
    selected_mask = scores >= scores.topk(k, dim=1).values[:, -1:]
    gt_numbers = torch.arange(1, len(scores) + 1, device=scores.device, dtype=torch.int32)
    return (selected_mask * gt_numbers[:, None]).amax(dim=0) - 1


def build_rfla_port(_: oj.Predictions, targets: oj.Targets, anchors: oj.Anchors) -> Reference:
    """Return our own PyTorch port of RFLA, on all pairs. The authors' code is not on PyPI."""
    settings = oj.RFLA()
    points = to_tensor(anchors.points)
    fields = [RESNET_RECEPTIVE_FIELDS[int(stride)] for stride in np.asarray(anchors.strides)]
    sides = to_tensor(np.float32(fields) * settings.fraction)

    def assign_image(gt_boxes: torch.Tensor) -> torch.Tensor:
        first = _label_top_k(_score_receptive_fields(gt_boxes, points, sides), settings.k)
        scores = _score_receptive_fields(gt_boxes, points, settings.decay * sides)
        gt_index = torch.where(first >= 0, first, _label_top_k(scores, settings.second_k))
        is_ignored = (gt_index < 0) & (scores.amax(dim=0) >= settings.ignore_threshold)
        return torch.where(is_ignored, -2, gt_index)

    images = _split_ground_truth(targets)
    return lambda: [assign_image(image.bboxes) for image in images]


def benchmark_mmdetection() -> None:
    """Compare the time and labels of dynamic soft labels and RFLA with their references."""
    size = (640, 640)
    anchors = oj.Anchors.grid(size)
    methods = [
        (oj.DynamicSoftLabel(), "MMDetection's own", build_dynamic_soft_label_reference),
        (oj.RFLA(), "Our PyTorch port, not the authors' code", build_rfla_port),
    ]
    cases = [("COCO-like", 64, 20, 120), ("crowded", 16, 150, 500)]
    for title, batch_size, mean_objects, slots in cases:
        predictions, targets = scenes.make_dense_batch(
            anchors, size, batch_size // BATCH_DIVISOR, mean_objects, slots
        )
        for assigner, reference_name, build_reference in methods:
            name = type(assigner).__name__
            assign = vectorize_assigner(assigner, anchors)
            assign_reference = build_reference(predictions, targets, anchors)
            timings = [
                time_jax(f"`{name}()`", assign, predictions, targets),
                time_fastest_thread_count(reference_name, assign_reference),
            ]
            print_timings(f"{name}, {title}: {describe_batch(targets, anchors)}", timings)
            expected = torch.stack(assign_reference()).cpu()
            print_label_mismatches(assign(predictions, targets), expected)
