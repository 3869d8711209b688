"""End-to-end runs of `train`: device utilization, and the accuracy of bfloat16."""

import itertools
import os
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import ota_jax as oj
from experiments.benchmarks.assignment import ON_CPU
from experiments.benchmarks.steps import time_train_step
from ota_jax.training.run_directory import read_metrics

RECIPE = "yolox-mini" if ON_CPU else "yolox-s"
OPTIONS_WITHOUT_PLOTS = oj.Options(pictures=0, eval_every=10**6, save_every=10**6)


def benchmark_busy() -> None:
    """Measure device utilization: the step time on preloaded batches over that in `train`."""
    subset, validation = oj.open_training(f"{os.environ['OTA_JAX_DATA']}/coco2017")
    # Repeat the records so that, like COCO, they exceed the image cache.
    data = replace(subset, records=list(subset.records) * 2000)
    recipe = oj.recipe(RECIPE).set("steps", 400).set("augmentation.scales", [1.0])
    with tempfile.TemporaryDirectory() as directory:
        oj.train(recipe, data, validation, directory, OPTIONS_WITHOUT_PLOTS)
        log_entries = read_metrics(Path(directory))[4:-2]
    resolved_recipe = recipe.resolve_for_dataset(data)
    batches = [batch for batch, _ in resolved_recipe.create_loader(data).stream(0, 10)]
    step_seconds = time_train_step(
        resolved_recipe, itertools.cycle(batches), steps_per_call=10
    ).seconds
    loop_seconds = statistics.fmean(
        recipe.batch_size / entry["images_per_second"] for entry in log_entries
    )
    wait_fraction = statistics.fmean(entry["data_wait"] for entry in log_entries)
    print(
        f"\nA step of `{RECIPE}` takes {loop_seconds * 1e3:.0f} ms in `train`, reading JPEGs, and "
        f"{step_seconds * 1e3:.0f} ms on preloaded batches: "
        f"the device is {step_seconds / loop_seconds:.0%} busy. "
        f"The loop waits for data {wait_fraction:.1%} of the time."
    )


def benchmark_precision() -> None:
    """Compare the mAP of float32 and bfloat16 training."""
    data, validation = oj.open_training(f"{os.environ['OTA_JAX_DATA']}/bccd")
    recipe = oj.recipe(RECIPE).set("steps", 1000).set("augmentation.scales", [1.0])
    recipe = recipe.set("batch_size", min(recipe.batch_size, 16)).set("optimizer.rate_batch", None)
    print(f"\n| `{RECIPE}` on BCCD, 1,000 steps | AP | AP50 |\n|---|--:|--:|")
    for dtype in "float32", "bfloat16":
        with tempfile.TemporaryDirectory() as directory:
            result = oj.train(
                recipe.set("precision", dtype), data, validation, directory, OPTIONS_WITHOUT_PLOTS
            )
        print(f"| {dtype} | {result['AP']:.3f} | {result['AP50']:.3f} |", flush=True)
