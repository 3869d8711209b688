"""What a run reports at its start and at its end."""

import statistics
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from ota_jax.assignment.parameterization import Parameterization
from ota_jax.core.serialization import find_leaves
from ota_jax.data.dataset import Dataset
from ota_jax.evaluation.evaluator import METRIC_PREFIXES
from ota_jax.recipes.recipe import Recipe

AVERAGED_METRICS = "positives", "unmatched", "ambiguous", "padding"
FINAL_METRICS = "loss", "skipped", "dropped_objects", "compilations"


def describe_start(recipe: Recipe, data: Dataset, start_step: int) -> Iterator[str]:
    """Yield the messages that precede the first step."""
    action = f"Resuming at step {start_step} of" if start_step else "Training for"
    yield (
        f"{action} {recipe.steps} steps on {data}, "
        f"with {jax.device_count()} {jax.default_backend()} device(s)."
    )
    query_count = recipe.detector.max_objects
    if data.max_objects > query_count:
        yield (
            f"An image has {data.max_objects} objects, but there are only {query_count} "
            "queries. The rest count as unmatched; detector.queries raises the number."
        )
    yield from _describe_assigner_settings(recipe)


def _describe_assigner_settings(recipe: Recipe) -> Iterator[str]:
    learned_names = [
        *recipe.assigner.init_params(recipe.detector.classes),
        *Parameterization(recipe.assigner, recipe.learn).names,
    ]
    constant_names = [
        name
        for name, leaf in find_leaves(recipe.assigner).items()
        if isinstance(leaf.value, Array | np.ndarray) and name not in learned_names
    ]
    if learned_names:
        yield f"Learning the assigner's {', '.join(learned_names)}."
    if constant_names:
        yield (
            f"These arrays of the assigner are constant: {', '.join(constant_names)}. "
            "To train one, add its name to the recipe's learn."
        )


def summarize_records(records: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the final scores and the training statistics of the records in `metrics.jsonl`."""
    last_record = records[-1]
    return (
        {name: score for name, score in last_record.items() if name.startswith(METRIC_PREFIXES)}
        | {name: statistics.fmean(record[name] for record in records) for name in AVERAGED_METRICS}
        | {name: last_record[name] for name in FINAL_METRICS}
    )
