"""`ota-jax compare`."""

from argparse import Namespace
from urllib.parse import quote

from ota_jax.cli.common import open_output_directory, parse_assignment
from ota_jax.cli.train import build_options, build_recipe
from ota_jax.data.sources import open_training
from ota_jax.errors import require
from ota_jax.recipes.recipe import Recipe
from ota_jax.reports.comparison import compare
from ota_jax.training.cluster import initialize_distributed
from ota_jax.training.distributed import is_primary_process


def run(arguments: Namespace) -> None:
    initialize_distributed(arguments.coordinator, arguments.hosts, arguments.host)
    recipes = _build_recipes(arguments)
    panoptic = next(iter(recipes.values())).detector.panoptic
    output_directory = open_output_directory(arguments).path
    data, validation = open_training(arguments.data, arguments.split, panoptic=panoptic)
    compare(recipes, data, validation, output_directory, arguments.seeds, build_options(arguments))
    if is_primary_process():
        print(f"The report is {output_directory / 'report.html'}.")


def _build_recipes(arguments: Namespace) -> dict[str, Recipe]:
    """Return a recipe for each combination of an assigner and the swept values, by name."""
    require(arguments.assigners or arguments.sweep, "compare needs --assigners or --sweep.")
    recipes = {name or "": build_recipe(arguments, name) for name in arguments.assigners or [None]}
    for text in arguments.sweep:
        setting, values = parse_assignment(text, "--sweep")
        require(setting != "seed", "Vary the seed with --seeds, not with --sweep.")
        require(values, f"--sweep {text} has no values.")
        recipes = {
            f"{name},{setting}={quote(str(value), safe='[], ')}".lstrip(","): recipe.set(
                setting, value
            )
            for name, recipe in recipes.items()
            for value in values
        }
    return recipes
