"""Training steps and inference against PyTorch, and each assigner's fraction of a step."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import ota_jax as oj
from experiments.benchmarks import ota_port, peers, scenes
from experiments.benchmarks.assignment import ON_CPU, vectorize_assigner
from experiments.benchmarks.timing import (
    Timing,
    print_row,
    print_timings,
    time_call,
    time_jax,
    time_torch,
)
from ota_jax.assignment.base import AssignerWithLoss
from ota_jax.assignment.structures import Batch
from ota_jax.detectors.base import Detector, Weights
from ota_jax.inference.model import detect
from ota_jax.training.initialization import initialize_weights
from ota_jax.training.step import Trainer
from ota_jax.weights.converters.yolox import convert_yolox

STEPS_PER_CALL = 1 if ON_CPU else 5
"""The number of consecutive steps in one timed call."""
MIN_SECONDS = 8 if ON_CPU else 2
"""The minimum total duration of the timed calls."""
NMS_CANDIDATE_COUNT = 300
"""The mean number of boxes per image that pass the score threshold."""


def time_train_step(
    recipe: oj.Recipe, batches: Iterator[Any], steps_per_call: int = STEPS_PER_CALL
) -> Timing:
    """Time `recipe`'s step on `batches`, with `steps_per_call` dispatched at once as in `train`."""
    trainer = Trainer(recipe.set("steps", 10_000))
    weights = initialize_weights(recipe.set("init", None), [], print)
    state = jax.jit(trainer.init_state)(weights, 0)
    start_time = time.perf_counter()
    step = jax.jit(trainer.step, donate_argnums=0).lower(state, next(batches)).compile()
    compile_seconds = time.perf_counter() - start_time
    memory = step.memory_analysis()

    def run_steps() -> object:
        nonlocal state
        metrics = None
        for _ in range(steps_per_call):
            state, metrics = step(state, next(batches))
        return metrics

    timing = time_call("", run_steps, MIN_SECONDS)
    return Timing(
        name="ours",
        seconds=timing.seconds / steps_per_call,
        first_call_seconds=compile_seconds + timing.first_call_seconds / steps_per_call,
        megabytes=memory.temp_size_in_bytes / 1e6 if memory else None,
    )


def time_torch_step(
    name: str, step: Callable[[], object], steps_per_call: int = STEPS_PER_CALL
) -> Timing:
    """Time a PyTorch training step."""
    single = time_torch(name, step, min_seconds=0)
    repeated = time_torch(
        name,
        lambda: [step() for _ in range(steps_per_call)],
        measure_memory=False,
        min_seconds=MIN_SECONDS,
    )
    return single._replace(seconds=repeated.seconds / steps_per_call)


def print_step_timings(title: str, timings: list[Timing], torch_step: Callable[[], object]) -> None:
    """Print the timings, and the first one's FLOP/s as a fraction of a large matmul's."""
    with FlopCounterMode(display=False) as counter:
        torch_step()
    side = 2048 if ON_CPU else 8192
    matrix = jax.random.normal(jax.random.key(0), (side, side), "float32" if ON_CPU else "bfloat16")
    peak_flops = 2 * side**3 / time_jax("", jax.numpy.matmul, matrix, matrix).seconds
    utilization = counter.get_total_flops() / timings[0].seconds / peak_flops
    print_timings(title, timings)
    print(f"\nFLOP utilization is {utilization:.0%} of a matmul's {peak_flops / 1e9:,.0f} GFLOP/s.")


def _time_assigner(recipe: oj.Recipe, size: tuple[int, int], mean_objects: float) -> Timing:
    anchors = recipe.detector.anchors(size)
    slots = recipe.slots or 100
    batch = scenes.make_dense_batch(anchors, size, recipe.batch_size, mean_objects, slots)
    return time_jax("our assigner alone", vectorize_assigner(recipe.assigner, anchors), *batch)


def make_random_batch(
    size: tuple[int, int], image_count: int, mean_objects: float = 7, slots: int = 100
) -> Batch:
    """Return random pixels and objects."""
    rng = np.random.default_rng(0)
    targets = []
    for count in scenes.compute_object_counts(image_count, mean_objects, slots):
        boxes, labels = scenes.sample_objects(rng, size, count)
        targets.append(oj.Targets.pad(boxes, labels, slots=slots, image_size=size))
    images = jax.device_put(rng.integers(0, 256, (image_count, *size, 3), np.uint8))
    return Batch(images, scenes.stack_trees(targets))


def benchmark_assigners() -> None:
    """Time each assigner as a fraction of a training step, on typical and crowded images."""
    size = (800, 1344)
    batch_size = 1 if ON_CPU else 16
    image_count = max(batch_size, 4)
    recipe_name = "ota-fcos-r50"
    # `max-iou` needs anchor boxes, and has a section of its own.
    assigner_names = [name for name in oj.ASSIGNERS if name != "max-iou"]
    recipe = oj.recipe(recipe_name)
    batch = make_random_batch(size, batch_size)
    step_seconds = time_train_step(recipe, itertools.repeat(batch)).seconds / batch_size
    anchors = recipe.detector.anchors(size)
    typical_batch = scenes.make_dense_batch(anchors, size, image_count, 7, slots=100)
    crowded_batch = scenes.make_dense_batch(anchors, size, 1, scenes.FILL_ALL_SLOTS, slots=500)
    print(
        f"\n**{len(anchors):,} anchors; "
        f"a step of {recipe_name} takes {step_seconds * 1e3:.0f} ms per image**\n"
    )
    print("| | ms per image | % of step | first call, s | ms, 500 objects | % of step | peak MB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in assigner_names:
        workload = _build_assigner_workload(oj.ASSIGNERS[name], anchors)
        typical = time_jax(name, workload, *typical_batch, min_seconds=0.3)
        crowded = time_jax(name, workload, *crowded_batch, min_seconds=0.3)
        seconds_per_image = typical.seconds / image_count
        print_row(
            f"`{name}`",
            f"{seconds_per_image * 1e3:.2f}",
            f"{100 * seconds_per_image / step_seconds:.2f}",
            f"{typical.first_call_seconds:.2f}",
            f"{crowded.seconds * 1e3:.2f}",
            f"{100 * crowded.seconds / step_seconds:.2f}",
            f"{crowded.megabytes:.0f}",
        )


def _build_assigner_workload(assigner: oj.Assigner, anchors: oj.Anchors) -> Callable[..., object]:
    """Return the function to time. AutoAssign works in its loss, so that is differentiated."""
    if not isinstance(assigner, AssignerWithLoss):
        return vectorize_assigner(assigner, anchors)

    def compute_loss(predictions: oj.Predictions, targets: oj.Targets) -> jax.Array:
        scene = oj.Scene(predictions, targets, anchors)
        return oj.total_loss(assigner.loss(scene, assigner(*scene)))

    return jax.vmap(jax.grad(compute_loss))


def benchmark_yolox() -> None:
    """Time YOLOX's training step and inference against the PyTorch original."""
    dataset, _ = oj.open_training(f"{os.environ['OTA_JAX_DATA']}/bccd")
    recipe = oj.recipe("yolox-mini" if ON_CPU else "yolox-s").set("augmentation.scales", [1.0])
    recipe = recipe.set("steps", 10_000).resolve_for_dataset(dataset)
    side = recipe.detector.resize.short
    batches = (batch for batch, _ in recipe.create_loader(dataset).stream(0, 10_000))
    if not ON_CPU:  # A GPU step is timed without data loading, which the `busy` section covers.
        batches = itertools.cycle(jax.device_put(list(itertools.islice(batches, 4))))
    steps_per_call = 20 if ON_CPU else STEPS_PER_CALL
    timings = [time_train_step(recipe, batches, steps_per_call)]

    torch_batches = peers.stream_yolox_batches(dataset, recipe, worker_count=1 if ON_CPU else 4)
    if not ON_CPU:
        device_batches = [[tensor.cuda() for tensor in next(torch_batches)] for _ in range(4)]
        torch_batches = itertools.cycle(device_batches)
    network = peers.build_yolox(recipe.detector)
    eager_step = peers.build_yolox_step(network)
    compiled_step = peers.build_yolox_step(peers.build_yolox(recipe.detector), use_compile=True)

    def run_step(step: Callable[..., None]) -> None:
        step(*next(torch_batches))

    for name, step in ("YOLOX's own", eager_step), ("with `torch.compile`", compiled_step):
        timings.append(time_torch_step(name, partial(run_step, step), steps_per_call))
    timings.append(_time_assigner(recipe, (side, side), mean_objects=20))
    title = "YOLOX training step with data loading" if ON_CPU else "YOLOX training step"
    print_step_timings(
        f"{title}: batch {recipe.batch_size}, {side} px", timings, partial(run_step, eager_step)
    )
    images = np.concatenate([next(batches).images for _ in range(4)])
    _compare_yolox_inference(network.eval(), images)


def _compare_yolox_inference(network: torch.nn.Module, images: np.ndarray) -> None:
    """Time both implementations with the weights of `network`, so that NMS has equal inputs."""
    from yolox.utils import fuse_model, postprocess

    tensors = {name: value.cpu().numpy() for name, value in network.state_dict().items()}
    model = convert_yolox("YOLOX's own", tensors)
    network = fuse_model(network)
    with torch.inference_mode():
        output = network(_to_bgr_nchw(images[:4]))
    scores = output[..., 4] * output[..., 5:].amax(dim=2)
    min_score = scores.ravel().topk(NMS_CANDIDATE_COUNT * len(scores)).values[-1].item()
    compare_inference(
        replace(model.detector, min_score=min_score),
        model.weights,
        images,
        lambda pixels: postprocess(network(pixels), model.detector.classes, min_score, 0.65),
    )


def benchmark_fcos() -> None:
    """Time OTA-FCOS's training step against torchvision's FCOS with the PyTorch port of OTA."""
    size = (384, 512) if ON_CPU else (800, 1344)
    batch_size = 2 if ON_CPU else 16
    recipe = oj.recipe("ota-fcos-r50").set("batch_size", batch_size)
    batch = make_random_batch(size, batch_size)
    detector = recipe.detector
    torch_step = ota_port.build_fcos_step(batch, detector.anchors(size), detector.classes)
    timings = [
        time_train_step(recipe, itertools.repeat(batch)),
        time_torch_step("torchvision's FCOS with our port of OTA", torch_step),
        _time_assigner(recipe, size, mean_objects=7),
    ]
    title = f"OTA-FCOS R50 training step: batch {batch_size}, {size[0]} x {size[1]}"
    print_step_timings(title, timings, torch_step)


def benchmark_detr() -> None:
    """Time DETR's training step and inference against transformers."""
    size = (384, 512) if ON_CPU else (800, 1088)
    batch_size = 2 if ON_CPU else 8
    recipe = oj.recipe("detr-r50").set("batch_size", batch_size).set("detector.classes", 91)
    network = peers.detr(pretrained=False, num_labels=91)
    batch = make_random_batch(size, batch_size)
    shape = (batch_size, scenes.DECODER_LAYER_COUNT, 100)
    normalized_boxes = oj.boxes.from_cxcywh(np.random.default_rng(0).random((*shape, 4)))
    layer_predictions = oj.Predictions(
        boxes=normalized_boxes * oj.boxes.extent(np.array(size)),
        class_logits=np.random.default_rng(0).random((*shape, 92)),
    )
    match_layers = jax.vmap(jax.vmap(oj.Hungarian(), (0, None)))
    torch_step = partial(peers.build_detr_step(network), peers.to_detr_inputs(batch))
    timings = [
        time_train_step(recipe, itertools.repeat(batch)),
        time_torch_step("transformers", torch_step),
        time_jax("our matching alone", match_layers, layer_predictions, batch.targets),
    ]
    title = f"DETR-R50 training step: batch {batch_size}, {size[0]} x {size[1]}"
    print_step_timings(title, timings, torch_step)
    compare_inference(
        recipe.detector,
        initialize_weights(recipe.set("init", None), [], print),
        np.asarray(make_random_batch(size, 1 if ON_CPU else 32, mean_objects=1, slots=1).images),
        lambda pixels: network.eval()(pixels).logits.softmax(-1).max(-1),
    )


def _to_bgr_nchw(images: np.ndarray) -> torch.Tensor:
    return peers.to_tensor(images[..., ::-1].copy()).permute(0, 3, 1, 2).float()


def compare_inference(
    detector: Detector,
    weights: Weights,
    images: np.ndarray,
    torch_detect: Callable[[torch.Tensor], object],
) -> None:
    """Time `detect` and `torch_detect` on one image, and on all of `images`."""
    size = images.shape[1:3]
    for batch_size in sorted({1, min(len(images), 32)}):
        batch = images[:batch_size]
        inputs = jax.device_put((weights, batch, np.float32([size] * batch_size)))
        with torch.inference_mode():
            timings = [
                time_call("ours", partial(detect, detector, *inputs, 100)),
                time_torch(
                    "PyTorch", partial(torch_detect, _to_bgr_nchw(batch)), measure_memory=False
                ),
            ]
        title = f"{type(detector).__name__} inference, float32"
        print_timings(f"{title}: batch {batch_size}, {size[0]} x {size[1]}", timings)
