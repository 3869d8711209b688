"""Load a recipe by name, from a file or from a user's module."""

import os
from collections.abc import Iterator
from typing import Any

import msgspec
import yaml
from etils import epath

from ota_jax.core.plugins import import_object
from ota_jax.core.serialization import replace_settings, restore_settings
from ota_jax.data.formats.files import read_text
from ota_jax.errors import InputError, lookup_choice, require
from ota_jax.recipes.assigners import replace_assigner
from ota_jax.recipes.catalog import RECIPES
from ota_jax.recipes.config_file import read_config
from ota_jax.recipes.recipe import Recipe
from ota_jax.runtime.storage import parse_path


class _RecipeFile(msgspec.Struct, forbid_unknown_fields=True):
    base: str
    assigner: str | None = None
    overrides: dict[str, Any] | None = None


def recipe(name: str | os.PathLike[str], assigner: str | None = None) -> Recipe:
    """Return a recipe.

    Args:
        name: A recipe's name, a run's `config.json`, a YAML file, or `module:name`.
        assigner: The name of an assigner that replaces the recipe's, or `module:name`.
    """
    source = os.fspath(name)
    if source.lower().endswith((".json", ".yaml", ".yml")):
        path = parse_path(source)
        require(path.exists(), f"{path} does not exist.")
        loaded = _read_stored_recipe(path) if path.suffix.lower() == ".json" else _read_yaml(path)
    elif ":" in source:
        loaded = import_object(source, Recipe)
    else:
        loaded = lookup_choice("recipe", source, RECIPES)
    return replace_assigner(loaded, assigner) if assigner else loaded


def _read_stored_recipe(path: epath.Path) -> Recipe:
    settings = read_config(path)["settings"]
    for fingerprint in "train", "validation":
        settings.pop(fingerprint, None)
    try:
        return restore_settings(Recipe, settings)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _read_yaml(path: epath.Path) -> Recipe:
    try:
        content = msgspec.convert(yaml.safe_load(read_text(path)), _RecipeFile)
        # Reading a file must not run code, so it can name only built-in parts.
        loaded = lookup_choice("recipe", content.base, RECIPES)
        if content.assigner:
            require(":" not in content.assigner, "give a module's assigner as --assigner.")
            loaded = replace_assigner(loaded, content.assigner)
        return replace_settings(loaded, dict(_flatten_overrides(content.overrides or {})))
    except msgspec.ValidationError as error:
        raise InputError(
            f"{path}: {error}. A recipe file has the keys base, assigner and overrides."
        ) from None
    except (yaml.YAMLError, InputError) as error:
        raise InputError(f"{path}: {' '.join(str(error).split())}") from None


def _flatten_overrides(overrides: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in overrides.items():
        if isinstance(value, dict):
            yield from _flatten_overrides(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
