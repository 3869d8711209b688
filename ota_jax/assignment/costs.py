"""Matching costs between predictions and ground truths. They add: `FocalCost() + LogIoUCost()`.

A cost is relative to labeling the anchor as background.
"""

import abc
import math
import re
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from ota_jax.assignment.pairs import Pairs, PairValues
from ota_jax.core.bucketing import BUCKET_SIZES
from ota_jax.core.config import PytreeConfig, get_attributes
from ota_jax.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Cost(PytreeConfig, abc.ABC):
    """One term of a matching cost. Subclasses implement `measure`."""

    weight: float | Array = 1.0
    """The multiplier of this term."""

    @abc.abstractmethod
    def measure(self, pairs: Pairs) -> PairValues:
        """Compute the unweighted cost of each pair, minus its anchor's background cost.

        Args:
            pairs: The pairs to evaluate.
        """

    def background(self, pairs: Pairs) -> PairValues | float:
        """Compute the unweighted cost of labeling each pair's anchor as background.

        Args:
            pairs: The pairs to evaluate.
        """
        return 0.0

    @property
    def lower_bound(self) -> float | Array:
        """A lower bound of `measure` plus `background`, or -inf if none is known.

        It lets an assigner exclude pairs without evaluating them. A subclass that lowers the
        values of its base class must override it too.
        """
        return -math.inf

    def compute_weighted_lower_bound(self) -> Array:
        """Compute a lower bound of `self(pairs, absolute=True)`, without the prior's penalty."""
        return jnp.where(self.weight > 0, self.weight * self.lower_bound, -jnp.inf)

    @property
    def terms(self) -> tuple["Cost", ...]:
        """The individual terms of this cost, with nested sums flattened."""
        return (self,)

    @property
    def uses_softmax(self) -> bool:
        """Whether class logits feed a softmax with no-object last."""
        return any(getattr(term, "softmax", False) for term in self.terms)

    def __call__(self, pairs: Pairs, *, absolute: bool = False) -> PairValues:
        """Compute the weighted cost of each pair, plus the prior's penalty.

        Args:
            pairs: The pairs to evaluate.
            absolute: Whether to add the anchor's background cost before weighting.
        """
        try:
            cost = pairs.map_in_chunks(self.measure, pairs.allowed.shape[1])
            if absolute:
                cost = cost + self.background(pairs)
            cost = self.weight * jnp.broadcast_to(cost, pairs.allowed.shape)
        except (TypeError, ValueError) as error:
            _diagnose_per_object_field(self, len(pairs.allowed), error)
            raise
        return cost if pairs.penalty is None else cost + pairs.penalty

    def __add__(self, other: "Cost") -> "Sum":
        return Sum(parts=_get_summands(self) + _get_summands(other))


def _diagnose_per_object_field(cost: Cost, slot_count: int, error: Exception) -> None:
    """Raise `InputError` if `error` names the lengths of both a bucket and a longer array field.

    It runs only after a failure, because a shape alone does not distinguish a per-object array from
    a valid per-class or per-anchor array.
    """
    lengths = set(map(int, re.findall(r"\d+", str(error))))
    if isinstance(error, InputError) or slot_count not in lengths.intersection(BUCKET_SIZES):
        return
    for term in cost.terms:
        for name, value in get_attributes(term).items():
            for shape in (getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(value)):
                if shape and shape[0] > slot_count and shape[0] in lengths:
                    raise InputError(
                        f"{type(term).__name__}.{name} has shape {shape}, but the targets were "
                        f"truncated to {slot_count} slots. Pass a per-object array as "
                        "Targets.pad(extras={key: array}), and read it with "
                        f"pairs.get_gt_extra(key). The cost raised: {error}"
                    ) from error


@dataclass(frozen=True, kw_only=True, repr=False)
class Sum(Cost):
    """A weighted sum of costs."""

    parts: tuple[Cost, ...]
    """The summands, each with its own weight."""

    @property
    def terms(self) -> tuple[Cost, ...]:
        return tuple(term for part in self.parts for term in part.terms)

    def measure(self, pairs: Pairs) -> PairValues:
        return jnp.asarray(sum(part.weight * part.measure(pairs) for part in self.parts))

    def background(self, pairs: Pairs) -> PairValues | float:
        return sum(part.weight * part.background(pairs) for part in self.parts)

    @property
    def lower_bound(self) -> float | Array:
        return sum(part.compute_weighted_lower_bound() for part in self.parts)

    def __repr__(self) -> str:
        expression = " + ".join(map(repr, self.parts))
        return expression if _is_unweighted_sum(self) else f"{self.weight} * ({expression})"


def _is_unweighted_sum(cost: Cost) -> bool:
    return isinstance(cost, Sum) and isinstance(cost.weight, float) and cost.weight == 1.0


def _get_summands(cost: Cost) -> tuple[Cost, ...]:
    return cost.terms if _is_unweighted_sum(cost) else (cost,)
