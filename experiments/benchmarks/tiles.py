"""Task-aligned and max-IoU assignment against Ultralytics and torchvision.

Ultralytics is not a dependency. Its rows need `uv run --with ultralytics`.
"""

import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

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

CASES = [("COCO-like", 64, 20, 120), ("crowded", 16, 150, 500)]
"""The title, the batch size on an accelerator, the mean object count and the slots."""


def build_ultralytics_assigner(
    predictions: oj.Predictions, targets: oj.Targets, anchors: oj.Anchors
) -> Callable[[], Any]:
    """Return its call on a batch that is padded to the largest object count, as its loss pads."""
    os.environ["YOLO_OFFLINE"] = "true"
    tal = importlib.import_module("ultralytics.utils.tal")
    assigner = tal.TaskAlignedAssigner(10, scenes.CLASS_COUNT, 0.5, 6.0, [8, 16, 32])
    slot_count = int(targets.valid.sum(axis=1).max())
    gt_arrays = targets.labels[..., None], targets.boxes, targets.valid[..., None]
    inputs = (
        jax.nn.sigmoid(predictions.class_logits),
        predictions.boxes,
        anchors.points,
        *(array[:, :slot_count] for array in gt_arrays),
        anchors.strides,
    )
    tensors = [to_tensor(array).float() for array in inputs]
    return lambda: assigner(*tensors)


def benchmark_task_aligned() -> None:
    """Compare `yolov8`'s time and labels with Ultralytics', and time `task-aligned` beside them."""
    size = (640, 640)
    anchors = oj.Anchors.grid(size)
    for title, batch_size, mean_objects, slots in CASES:
        batch = scenes.make_dense_batch(
            anchors, size, batch_size // BATCH_DIVISOR, mean_objects, slots, seed=1
        )
        timings = []
        for name in "yolov8", "task-aligned":
            assign = jax.vmap(lambda *inputs, name=name: oj.ASSIGNERS[name](*inputs, anchors))
            timings.append(time_jax(f"`{name}`", assign, *batch))
        title = f"Task-aligned, {title}: {describe_batch(batch[1], anchors)}"
        if importlib.util.find_spec("ultralytics") is None:
            print_timings(f"{title}. Ultralytics is not installed", timings)
            continue
        assign_reference = build_ultralytics_assigner(*batch, anchors)
        print_timings(title, [*timings, time_fastest_thread_count("Ultralytics", assign_reference)])
        *_, foreground, gt_index = assign_reference()
        expected = torch.where(foreground.bool(), gt_index, -1).cpu()
        print_label_mismatches(vectorize_assigner(oj.YOLOv8(), anchors)(*batch), expected)


def benchmark_max_iou() -> None:
    """Compare `max-iou`'s time and labels with torchvision's, on RetinaNet's anchors."""
    size = (768, 1216)
    scales = [4 * 2 ** (i / 3) for i in range(3)]
    anchors = oj.Anchors.grid(size, (8, 16, 32, 64, 128), 0, scales=scales, ratios=(0.5, 1, 2))
    anchor_boxes = to_tensor(anchors.boxes)
    matcher = Matcher(0.5, 0.4, allow_low_quality_matches=True)
    for title, batch_size, mean_objects, slots in CASES:
        image_count = max(batch_size // BATCH_DIVISOR // 4, 2)
        batch = scenes.make_dense_batch(
            anchors, size, image_count, mean_objects, slots, class_count=1
        )
        targets = batch[1]
        gt_boxes = [
            to_tensor(boxes[valid])
            for boxes, valid in zip(targets.boxes, targets.valid, strict=True)
        ]

        def assign_reference(gt_boxes: list[torch.Tensor] = gt_boxes) -> list[torch.Tensor]:
            return [matcher(box_iou(boxes, anchor_boxes)) for boxes in gt_boxes]

        assign = vectorize_assigner(oj.MaxIoU(), anchors)
        timings = [
            time_jax("`max-iou`", assign, *batch),
            time_fastest_thread_count("torchvision", assign_reference),
        ]
        print_timings(f"Max-IoU, {title}: {describe_batch(targets, anchors)}", timings)
        print_label_mismatches(
            assign(*batch), np.stack([labels.cpu() for labels in assign_reference()])
        )
