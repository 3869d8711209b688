"""Helpers that several commands use."""

from argparse import Namespace
from typing import Any

import yaml

from ota_jax.errors import InputError, require
from ota_jax.inference.model import Model
from ota_jax.runtime.outputs import OutputDirectory
from ota_jax.runtime.storage import parse_path
from ota_jax.weights.loading import load


def open_output_directory(arguments: Namespace) -> OutputDirectory:
    """Return the directory for a command's results. It must not be a run's, which has its own."""
    path = parse_path(arguments.out)
    require(path.is_dir() or not path.exists(), f"--out must be a directory, but {path} is a file.")
    require(
        not (path / "config.json").exists(),
        f"{path} holds a run or a model, whose results would be overwritten. Choose another --out.",
    )
    return OutputDirectory(path, arguments.command)


def parse_assignment(text: str, flag: str = "--set") -> tuple[str, Any]:
    """Return the name and the YAML value of `NAME=VALUE`. A `--sweep` value is a list."""
    name, separator, value = text.partition("=")
    require(separator, f"{flag} takes NAME=VALUE, got {text!r}.")
    try:
        return name, yaml.safe_load(f"[{value}]" if flag == "--sweep" else value)
    except yaml.YAMLError:
        raise InputError(f"The value of {flag} {text} cannot be read.") from None


def load_model_from_arguments(arguments: Namespace) -> Model:
    """Return the model that the arguments name, with their image size and inference settings."""
    if getattr(arguments, "step", None) is None:
        model = load(arguments.weights)
    else:
        from ota_jax.training.checkpoint_model import load_checkpoint

        model = load_checkpoint(arguments.weights, arguments.step)
    if arguments.image_size is not None:
        model = model.set(
            "detector.resize", model.detector.resize.with_shortest_edge(arguments.image_size)
        )
    for text in arguments.set:
        model = model.set(*parse_assignment(text))
    return model
