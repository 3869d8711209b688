"""A comparison of training runs across assigners and seeds."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from ota_jax.data.dataset import Dataset
from ota_jax.errors import require
from ota_jax.plots import charts
from ota_jax.recipes.recipe import Recipe
from ota_jax.reports.pages import REPORT_FILES, Image, Table, write_page
from ota_jax.runtime.console import log_message
from ota_jax.runtime.outputs import OutputDirectory
from ota_jax.runtime.storage import parse_path, write_bytes, write_json
from ota_jax.training.distributed import is_primary_process, run_on_primary
from ota_jax.training.loop import train
from ota_jax.training.options import Options
from ota_jax.training.run_directory import read_metrics

METRIC_HEADINGS = {
    "AP50": "AP50",
    "positives": "positives/object",
    "unmatched": "unmatched fraction",
    "ambiguous": "ambiguous/object",
    "seconds_per_step": "s/step",
}
"""The column heading of each metric, besides AP, that is averaged over seeds."""


def compare(
    recipes: Mapping[str, Recipe],
    data: Dataset,
    validation: Dataset,
    out: epath.PathLike,
    seeds: Sequence[int] = (0, 1, 2),
    options: Options = Options(),
) -> dict[str, Any]:
    """Train each recipe with each seed, print a table of mean metrics, and write a report.

    Args:
        recipes: The recipes, by name.
        data: The training dataset.
        validation: The validation dataset.
        out: The output directory. Each run is in `out/NAME/seed-N`, and finished runs are reused.
        seeds: The seeds. Each fixes the initial weights and the batches for all assigners.
        options: The options of each run.

    Returns:
        The contents of `result.json`, with each recipe's metrics under `"assigners"`.
    """
    require(
        recipes and seeds,
        f"compare requires at least one recipe and one seed, got {list(recipes)} and {seeds}.",
    )
    # Reject an invalid recipe before any run starts.
    for recipe in recipes.values():
        recipe.resolve_for_dataset(data)
    directory = parse_path(out)
    seeds = list(dict.fromkeys(seeds))
    with OutputDirectory(directory, "compare") as output:

        def reserve_outputs() -> None:
            has_runs = any(directory.glob("*/seed-*/result.json"))
            output.reserve([*REPORT_FILES, "curves.png"], is_own=has_runs)

        run_on_primary(reserve_outputs)
        run_results: dict[str, list[dict[str, Any]]] = {name: [] for name in recipes}
        for seed in seeds:
            for name, recipe in recipes.items():
                if is_primary_process():
                    log_message(f"{name}, seed {seed}")
                run_directory = _get_run_directory(directory, name, seed)
                run_results[name].append(
                    train(recipe.set("seed", seed), data, validation, run_directory, options)
                )
        summaries = {name: _summarize_runs(runs) for name, runs in run_results.items()}
        result = {"assigners": summaries, "seeds": seeds} | validation.get_counts()
        if is_primary_process():
            _write_report(directory, f"Assigners on {data.name}", summaries, seeds)
            write_json(directory / "result.json", result)
        return result


def _get_run_directory(directory: epath.Path, name: str, seed: int) -> epath.Path:
    return directory / name / f"seed-{seed}"


def _summarize_runs(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the mean of each metric and the standard deviation of AP, skipping None values."""
    values_by_metric = {
        metric: [run[metric] for run in runs if run[metric] is not None]
        for metric in ("AP", *METRIC_HEADINGS)
    }
    means = {
        metric: statistics.fmean(values) if values else None
        for metric, values in values_by_metric.items()
    }
    ap_by_seed = values_by_metric["AP"]
    ap_deviation = statistics.stdev(ap_by_seed) if len(ap_by_seed) > 1 else None
    return means | {"AP_deviation": ap_deviation, "AP_by_seed": ap_by_seed}


def _write_report(
    directory: epath.Path,
    title: str,
    summaries: Mapping[str, Mapping[str, Any]],
    seeds: Sequence[int],
) -> None:
    """Print the table, and write `curves.png` and `report.html`."""
    headings = {"AP": "AP", "AP_deviation": "± s.d."} | METRIC_HEADINGS
    rows = [(name, *(summary[key] for key in headings)) for name, summary in summaries.items()]
    table = Table(f"Means over {len(seeds)} seed(s)", ["assigner", *headings.values()], rows)
    table.print()
    logs_by_name = {
        name: [read_metrics(_get_run_directory(directory, name, seed)) for seed in seeds]
        for name in summaries
    }
    figure = charts.plot_learning_curves(logs_by_name)
    write_bytes(directory / "curves.png", figure.to_png())
    image = Image.from_figure(figure, "Bands span the minimum and maximum over seeds.")
    write_page(directory / "report.html", title, [table], {"Learning curves": [image]})
