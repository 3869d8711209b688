"""Convert between an assigner's learned settings and unconstrained parameters."""

import dataclasses
import difflib
import math
import typing
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ota_jax.assignment.base import Assigner
from ota_jax.assignment.box_costs import LogIoUCost, SmoothL1Cost
from ota_jax.assignment.class_costs import FocalCost
from ota_jax.assignment.costs import Cost
from ota_jax.core.intervals import POSITIVE, UNIT, Interval
from ota_jax.core.serialization import Leaf, find_leaves, list_union_members, substitute_leaves
from ota_jax.errors import require
from ota_jax.solvers.transport.fused import FusedGromovWasserstein
from ota_jax.solvers.transport.sinkhorn import Sinkhorn

RANGE_KEY = "range"
"""The key of a dataclass field's metadata that holds its `(lower, upper)` bounds."""
BUILT_IN_RANGES: dict[type, dict[str, Interval]] = {
    Cost: {"weight": POSITIVE},
    FocalCost: {"alpha": UNIT, "gamma": POSITIVE},
    LogIoUCost: {"floor": POSITIVE, "shift": POSITIVE},
    SmoothL1Cost: {"beta": POSITIVE},
    Sinkhorn: {"epsilon": POSITIVE, "object_penalty": POSITIVE, "anchor_penalty": POSITIVE},
    FusedGromovWasserstein: {"alpha": UNIT, "unit": POSITIVE},
}
"""The ranges of the built-in fields. They also apply to subclasses."""


class Parameterization:
    """A map from unconstrained parameters to an assigner whose learned settings are in range.

    A positive setting is the exponential of its parameter, and a bounded one a scaled sigmoid.
    A field declares its range with `dataclasses.field(metadata={"range": (lower, upper)})`.

    Args:
        assigner: The assigner, with the initial values.
        learn: The settings to learn, as dotted names or glob patterns such as
            `cost.parts.*.weight`. A pattern selects only real numbers that are inside their range.

    Raises:
        InputError: If an item of `learn` selects no setting.
    """

    def __init__(self, assigner: Assigner, learn: str | Sequence[str]) -> None:
        self._assigner = assigner
        leaves = find_leaves(assigner)
        self._leaves = {
            name: leaves[name]
            for pattern in ([learn] if isinstance(learn, str) else learn)
            for name in _select_names(type(assigner).__name__, leaves, pattern)
        }
        self._ranges = {name: _get_range(leaf) for name, leaf in self._leaves.items()}

    @property
    def names(self) -> tuple[str, ...]:
        """The dotted names of the learned settings."""
        return tuple(self._leaves)

    def init_params(self) -> dict[str, Array]:
        """Return the unconstrained parameters that give the initial values, by name."""
        return {
            name: self._ranges[name].unconstrain(jnp.asarray(leaf.value, float).astype(float))
            for name, leaf in self._leaves.items()
        }

    def compute_values(self, params: Mapping[str, Array]) -> dict[str, Array]:
        """Return the value of each learned setting, by name.

        Args:
            params: Unconstrained parameters, with the keys of `init_params`.
        """
        require(
            params.keys() == self._ranges.keys(),
            f"params must have the keys {sorted(self._ranges)}, got {sorted(params)}.",
        )
        return {name: interval.constrain(params[name]) for name, interval in self._ranges.items()}

    def build_assigner(self, params: Mapping[str, Array]) -> Assigner:
        """Return the assigner with the learned values. It is differentiable in `params`.

        Args:
            params: Unconstrained parameters, with the keys of `init_params`.
        """
        return substitute_leaves(self._assigner, self.compute_values(params))


def _select_names(assigner_name: str, leaves: dict[str, Leaf], pattern: str) -> list[str]:
    """Return the learnable settings that match `pattern`, or are in a group that matches it."""
    path = pattern.removeprefix("assigner.")
    reasons = {name: _explain_unlearnable(leaf) for name, leaf in leaves.items()}
    matches = [name for name in leaves if fnmatchcase(name, path) or fnmatchcase(name, f"{path}.*")]
    learnable = [name for name in leaves if reasons[name] is None]
    suggestions = difflib.get_close_matches(path, learnable, n=1)
    hint = f" Did you mean {suggestions[0]!r}?" if suggestions else ""
    require(
        matches,
        f"No setting of {assigner_name} matches {pattern!r} in learn.{hint} "
        f"Its real-valued settings are: {', '.join(learnable) or 'none'}.",
    )
    selected = [name for name in matches if name in learnable]
    require(
        selected,
        f"{pattern!r} in learn selects nothing that can be learned: "
        f"{'; '.join(f'{name} {reasons[name]}' for name in matches)}.",
    )
    return selected


def _explain_unlearnable(leaf: Leaf) -> str | None:
    """Return why a setting cannot be learned and what to do, or None if it can be."""
    if not _is_real_valued(leaf):
        return (
            f"is {leaf.value!r}, and only floats and float arrays have a gradient, so remove it "
            "from learn (--sweep compares its values)"
        )
    interval = _get_range(leaf)
    if not interval.contains(leaf.value):
        return f"is {leaf.value}, so set an initial value inside the open interval {interval}"
    return None


def _is_real_valued(leaf: Leaf) -> bool:
    """Return whether the value is a float, or an integer in a field that accepts floats."""
    value = leaf.value
    if isinstance(value, bool) or not isinstance(
        value, int | float | np.number | np.ndarray | Array
    ):
        return False
    if jnp.issubdtype(jnp.result_type(value), jnp.floating):
        return True
    hint = typing.get_type_hints(type(leaf.owner)).get(leaf.attribute)
    return bool({float, Any} & set(list_union_members(hint)))


def _get_range(leaf: Leaf) -> Interval:
    """Return the range that the nearest class in the owner's MRO declares for the setting."""
    for cls in type(leaf.owner).__mro__:
        field: dataclasses.Field[Any] | None = (
            vars(cls).get("__dataclass_fields__", {}).get(leaf.attribute)
        )
        if field and RANGE_KEY in field.metadata:
            bounds = field.metadata[RANGE_KEY]
            require(
                isinstance(bounds, tuple | list)
                and len(bounds) == 2
                and all(isinstance(bound, int | float) for bound in bounds)
                and bounds[0] < bounds[1],
                f"The range of {cls.__name__}.{leaf.attribute} must be two numbers (lower, upper) "
                f"with lower < upper, got {bounds!r}. Use math.inf for no bound.",
            )
            return Interval(*bounds)
        if leaf.attribute in BUILT_IN_RANGES.get(cls, {}):
            return BUILT_IN_RANGES[cls][leaf.attribute]
    return Interval(-math.inf, math.inf)
