"""Load the model of one of a run's checkpoints."""

from dataclasses import replace

from etils import epath

from ota_jax.core.serialization import restore_settings
from ota_jax.data.dataset import Category
from ota_jax.detectors.base import Detector
from ota_jax.errors import require
from ota_jax.inference.model import Model
from ota_jax.recipes.config_file import read_config
from ota_jax.runtime.storage import parse_path
from ota_jax.training.checkpoints import read_state
from ota_jax.training.learned_settings import get_learned_values, merge_learned_values
from ota_jax.training.run_directory import CONFIG
from ota_jax.training.step import get_inference_weights
from ota_jax.weights.loading import BEST_WEIGHTS, CHECKPOINTS, load


def load_checkpoint(run: epath.PathLike, step: int) -> Model:
    """Return the model that a run had at a checkpoint, with the learned settings of that step.

    Args:
        run: The run directory.
        step: The step of a checkpoint that the run has kept.
    """
    directory = parse_path(run)
    require((directory / CONFIG).exists(), f"{directory} is not a run directory.")
    config = read_config(directory / CONFIG)
    detector = restore_settings(Detector, config["settings"], "detector")
    state = read_state(directory / CHECKPOINTS, step)
    weights = get_inference_weights(state, detector)
    if (directory / BEST_WEIGHTS).exists():  # It has the record of the training images.
        model = replace(load(directory / BEST_WEIGHTS), weights=weights)
    else:
        classes = tuple(Category(**category) for category in config["classes"])
        validated_on = config["settings"]["validation"]
        model = Model(detector.for_inference(), weights, classes, validated_on=validated_on)
    learned = get_learned_values(state.trained, state.fixed)
    settings = merge_learned_values(config["settings"], learned)
    return replace(model, assigner_settings=settings.assigner, learned_settings=settings.learned)
