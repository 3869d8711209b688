"""Give a user's own parts names that work wherever the built-in names do."""

from typing import Any

from ota_jax.assignment.base import Assigner
from ota_jax.assignment.registry import ASSIGNERS, BUILT_IN_ASSIGNERS
from ota_jax.backbones.base import BUILT_IN_BACKBONES, REGISTERED_BACKBONES, Backbone
from ota_jax.errors import InputError, require
from ota_jax.recipes.catalog import RECIPES
from ota_jax.recipes.recipe import Recipe

_REGISTRIES: dict[type, tuple[dict[str, Any], frozenset[str]]] = {
    Assigner: (ASSIGNERS, BUILT_IN_ASSIGNERS),
    Backbone: (REGISTERED_BACKBONES, frozenset(BUILT_IN_BACKBONES)),
    Recipe: (RECIPES, frozenset(RECIPES)),
}


def register[T](name: str, value: T) -> T:
    """Name an assigner, a backbone or a recipe, and return it.

    A detector needs no registration: weights files find it by its class name once it is imported.

    Args:
        name: Letters, digits, `-` and `_`. It must not be a built-in name. Registering it again
            replaces the earlier value.
        value: An instance of `Assigner`, `Backbone` or `Recipe`.
    """
    require(
        name.replace("-", "").replace("_", "").isalnum(),
        f"name must consist of letters, digits, - and _, got {name!r}.",
    )
    for base_class, (registry, built_in_names) in _REGISTRIES.items():
        if isinstance(value, base_class):
            require(name not in built_in_names, f"{name!r} is a built-in {base_class.__name__}.")
            registry[name] = value
            return value
    raise InputError(f"value must be an instance of Assigner, Backbone or Recipe, got {value!r}.")
