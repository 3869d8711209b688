"""Immutable configurations that are pytrees, and so pass through `jit` and `grad`."""

import dataclasses
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np

from ota_jax.errors import require

type _AuxiliaryData = tuple[tuple[str, ...], tuple[tuple[str, object], ...]]
"""The names of the leaves, and the static attributes."""


class PytreeConfig:
    """Base of the frozen dataclasses that configure an assignment or a loss.

    Every subclass is a pytree. Arrays in its fields are leaves, so they can be traced and
    differentiated; plain Python values are static, so they can decide shapes.
    """

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, _flatten, cls._unflatten)

    @classmethod
    def _unflatten(cls, auxiliary_data: _AuxiliaryData, children: Iterable[object]) -> Self:
        # JAX rebuilds trees around placeholders, which must not reach `__post_init__`.
        config = object.__new__(cls)
        leaf_names, static_items = auxiliary_data
        # A leaf remains a leaf, even if JAX replaces it with a Python scalar.
        vars(config).update(static_items, _leaves=leaf_names)
        vars(config).update(zip(leaf_names, children, strict=True))
        return config

    def replace(self: Any, **changes: Any) -> Self:
        """Return a copy with other values in some fields."""
        if "__dataclass_fields__" in vars(type(self)):
            return dataclasses.replace(self, **changes)
        # A subclass without the decorator may have its own constructor, with any signature.
        unknown = changes.keys() - get_attributes(self).keys()
        require(not unknown, f"{type(self).__name__} has no attribute {', '.join(unknown)}.")
        config = object.__new__(type(self))
        vars(config).update(get_attributes(self) | changes)
        getattr(config, "__post_init__", lambda: None)()
        return config


def get_attributes(config: object) -> dict[str, Any]:
    """Return the fields of a dataclass, and any other attributes that its constructor has set."""
    fields = dataclasses.fields(config) if dataclasses.is_dataclass(config) else ()
    attributes = {field.name: getattr(config, field.name) for field in fields}
    if "__dataclass_fields__" in vars(type(config)):
        return attributes
    return attributes | {
        name: value
        for name, value in vars(config).items()
        if name != "_leaves" and not isinstance(getattr(type(config), name, None), cached_property)
    }


def _is_static(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_static, value))
    if isinstance(value, PytreeConfig):
        return False
    return value is None or isinstance(value, int | float | str | np.generic) or callable(value)


def _flatten(config: PytreeConfig) -> tuple[list[object], _AuxiliaryData]:
    values = get_attributes(config)
    leaves = getattr(config, "_leaves", ())
    traced = {
        name: value for name, value in values.items() if name in leaves or not _is_static(value)
    }
    static = tuple((name, value) for name, value in values.items() if name not in traced)
    return list(traced.values()), (tuple(traced), static)
