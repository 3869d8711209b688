"""`oj.pytorch` in the examples of docs/pytorch.md, against YOLOX's and transformers' own assigners."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch

import ota_jax as oj
from experiments.benchmarks import scenes
from experiments.benchmarks.assignment import BATCH_DIVISOR, build_yolox_assigner
from experiments.benchmarks.peers import DEVICE, build_yolox_step, to_label_rows, to_tensor
from experiments.benchmarks.timing import (
    print_timings,
    time_fastest_thread_count,
    time_jax,
)

PAGE = Path(__file__).parents[2] / "docs/pytorch.md"
YOLOX_SLOTS = 120
MEAN_OBJECTS = 20


def load_example(name: str) -> Any:
    """Run the page's Python block that defines the class or function `name`, and return it."""
    blocks = re.findall(r"^```python\n(.*?)^```$", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    (block,) = (block for block in blocks if re.search(rf"^(class|def) {name}\(", block, re.M))
    namespace: dict[str, Any] = {"__name__": PAGE.stem}
    exec(block, namespace)
    return namespace[name]


_time_without_memory = partial(time_fastest_thread_count, measure_memory=False)


def _compare_yolox_losses() -> None:
    from yolox.models import YoloxHead

    size = (640, 640)
    anchors = oj.Anchors.grid(size)
    image_count = 64 // BATCH_DIVISOR
    predictions, targets = scenes.make_dense_batch(
        anchors, size, image_count, MEAN_OBJECTS, YOLOX_SLOTS
    )
    labels = to_label_rows(targets)
    columns = [
        oj.boxes.to_cxcywh(predictions.boxes),
        np.expand_dims(predictions.objectness_logits, 2),
        predictions.class_logits,
    ]
    outputs = to_tensor(np.concatenate(columns, axis=2)).requires_grad_()
    head = load_example("AdapterHead")(scenes.CLASS_COUNT, width=0.125)
    assign_natively = jax.vmap(partial(oj.SimOTA(), anchors=anchors))
    description = f"{image_count} images, {len(anchors):,} anchors, mean {MEAN_OBJECTS} objects"
    timings = [
        _time_without_memory("`oj.pytorch`", partial(head.assign_batch, size, labels, outputs)),
        _time_without_memory("YOLOX's own", build_yolox_assigner(predictions, targets, anchors)),
    ]

    cells = to_tensor(anchors.points / anchors.strides[:, None] - 0.5)[None]
    grid = [cells[..., 0]], [cells[..., 1]], [to_tensor(anchors.strides)[None]]
    images = torch.empty(image_count, 0, *size)  # The loss reads only their size.
    arguments = images, *grid, labels, outputs, [], torch.float32
    calls = {
        "`oj.pytorch`": partial(head.get_losses, *arguments),
        "YOLOX's own": partial(YoloxHead(scenes.CLASS_COUNT, width=0.125).get_losses, *arguments),
    }
    loss_timings = [_time_without_memory(name, call) for name, call in calls.items()]
    losses = " and ".join(f"{call()[0].item():.6f}" for call in calls.values())
    # This comes last, because `time_jax` clears the adapter's compiled code.
    timings.append(time_jax("JAX arrays, no adapter", assign_natively, predictions, targets))
    print_timings(f"YOLOX's assignment: {description}", timings)
    print_timings(f"YOLOX's loss, forward: {description}", loss_timings)
    print(f"\nThe losses are {losses}.")


def _compare_yolox_steps() -> None:
    from yolox.models import YoloPafpn, YoloxHead, YoloxModule

    size = (256, 256)
    image_count = 16 // BATCH_DIVISOR
    _, targets = scenes.make_dense_batch(
        oj.Anchors.grid(size), size, image_count, MEAN_OBJECTS, YOLOX_SLOTS
    )
    images = torch.rand(image_count, 3, *size, device=DEVICE) * 255
    timings = []
    for name, head_class in (
        ("`oj.pytorch`", load_example("AdapterHead")),
        ("YOLOX's own", YoloxHead),
    ):
        torch.manual_seed(0)
        head = head_class(scenes.CLASS_COUNT, width=0.25)
        head.initialize_biases(1e-2)
        step = build_yolox_step(YoloxModule(YoloPafpn(0.33, 0.25), head).to(DEVICE))
        timings.append(_time_without_memory(name, partial(step, images, to_label_rows(targets))))
    print_timings(f"YOLOX's training step: width 0.25, {image_count} images of 256 px", timings)


def _compare_detr_matchers(image_count: int, query_count: int, mean_objects: int) -> None:
    from transformers import DetrConfig
    from transformers.loss.loss_for_object_detection import HungarianMatcher

    def sample_boxes(*shape: int) -> torch.Tensor:
        return torch.rand(*shape, 4, device=DEVICE) * 0.5 + 0.1

    torch.manual_seed(0)
    shape = image_count, query_count
    layers = [
        {
            "logits": torch.randn(*shape, scenes.CLASS_COUNT + 1, device=DEVICE),
            "pred_boxes": sample_boxes(*shape),
        }
        for _ in range(scenes.DECODER_LAYER_COUNT)
    ]
    labels = [
        {
            "class_labels": torch.randint(scenes.CLASS_COUNT, (count,), device=DEVICE),
            "boxes": sample_boxes(count),
        }
        for count in scenes.compute_object_counts(image_count, mean_objects, 100)
    ]
    config = DetrConfig()
    matcher = HungarianMatcher(config.class_cost, config.bbox_cost, config.giou_cost)
    calls = {
        "`oj.pytorch`": partial(load_example("match_layers"), layers, labels, config),
        "transformers' own": lambda: [matcher(layer, labels) for layer in layers],
    }
    print_timings(
        f"DETR's matcher: {len(layers)} layers, {image_count} images, {query_count} queries, "
        f"mean {mean_objects} objects",
        [_time_without_memory(name, call) for name, call in calls.items()],
    )
    actual, expected = (
        torch.cat([torch.stack(pair) for layer in call() for pair in layer], dim=1)
        for call in calls.values()
    )
    print(f"\n{(actual != expected).any(dim=0).sum()} of {actual.shape[1]:,} matches differ.")


def benchmark_pytorch() -> None:
    """Time YOLOX's assignment, loss and step, and DETR's matcher, with and without the adapter."""
    _compare_yolox_losses()
    _compare_yolox_steps()
    _compare_detr_matchers(image_count=16, query_count=100, mean_objects=7)
    _compare_detr_matchers(image_count=2, query_count=100, mean_objects=7)
