"""`ota-jax demo`."""

from argparse import Namespace

from ota_jax.cli.train import print_result
from ota_jax.data.sources import open_training
from ota_jax.plots.explanation import plot_overview
from ota_jax.recipes.sources import recipe
from ota_jax.runtime.outputs import OutputDirectory
from ota_jax.runtime.storage import parse_path, write_bytes
from ota_jax.training.loop import train
from ota_jax.training.options import Options
from ota_jax.training.run_directory import RESULT
from ota_jax.weights.loading import FINAL_WEIGHTS, load


def run(arguments: Namespace) -> None:
    base = recipe("yolox-mini", arguments.assigner)
    demo_recipe = (
        base.set("steps", arguments.steps)
        .set("detector.width", 0.125)
        .set("detector.resize", base.detector.resize.with_shortest_edge(128))
        .set("optimizer.rate", 0.02)
    )
    data, validation = open_training("generated")
    with OutputDirectory(parse_path(arguments.out), "demo") as output:
        is_finished_run = all((output.path / name).exists() for name in (RESULT, FINAL_WEIGHTS))
        output.reserve(["demo.png"], is_own=is_finished_run)
        result = train(demo_recipe, data, validation, arguments.out, Options(pictures=0))
        figure = plot_overview(
            load(arguments.out), validation, arguments.assigner, demo_recipe.assigner
        )
        image_path = output.path / "demo.png"
        write_bytes(image_path, figure.to_png())
    print_result(result, arguments.out)
    print(f"{image_path} shows detections and assignments on validation scenes.")
