"""Convert between an assigner's name and its variant for a recipe's detector."""

from dataclasses import replace

from ota_jax.assignment.base import Assigner
from ota_jax.assignment.registry import ASSIGNERS, create_assigner
from ota_jax.core.plugins import import_object
from ota_jax.core.serialization import flatten_settings
from ota_jax.detectors.base import Detector
from ota_jax.recipes.recipe import Recipe


def replace_assigner(recipe: Recipe, name: str) -> Recipe:
    """Return the recipe with the named assigner, adapted to its detector."""
    return replace(recipe, assigner=lookup_assigner(name, recipe.detector))


def lookup_assigner(name: str, detector: Detector) -> Assigner:
    """Return the variant for `detector` of a named assigner, or a `module:name` one unchanged."""
    head = detector.head_spec
    assigner = import_object(name, Assigner) if ":" in name else create_assigner(name, head)
    detector.validate_assigner(assigner)
    return assigner


def get_assigner_name(recipe: Recipe) -> str | None:
    """Return the name that gives the recipe's assigner, or else one of its class, if any."""
    settings = flatten_settings({"assigner": recipe.assigner})
    same_type_names = [
        name for name, assigner in ASSIGNERS.items() if type(assigner) is type(recipe.assigner)
    ]
    for name in same_type_names:
        candidate = create_assigner(name, recipe.detector.head_spec)
        if flatten_settings({"assigner": candidate}) == settings:
            return name
    return same_type_names[0] if same_type_names else None
