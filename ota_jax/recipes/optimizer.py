"""Optimizers and learning rate schedules, as serializable settings."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ota_jax.core.barriers import materialize_on_cpu
from ota_jax.core.sharding import MIN_SHARDED_SIZE
from ota_jax.detectors.base import Weights
from ota_jax.errors import require_positive, validate_choices

MIN_WARMUP_STEPS = 100
ASSIGNER_PREFIX = "assigner."
"""The name prefix of the parameters from `Assigner.init_params`."""
UNCONSTRAINED_PREFIX = "unconstrained."
"""The name prefix of the parameters from `Recipe.learn`."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A warm-up and a decay. Times are fractions of the run, so a schedule fits any length."""

    warmup: float = 0.0
    """The length of the warm-up. If above 0, it lasts at least min(100 steps, 10 % of the run)."""
    warmup_power: float = 1.0
    """The exponent of the warm-up curve: 1 is linear, 2 is quadratic."""
    warmup_from: float = 0.0
    """The learning rate multiplier at the start of the warm-up."""
    constant_warmup: bool = False
    """Whether the learning rate multiplier stays at `warmup_from` until the warm-up ends."""
    decay: Literal["cosine", "linear"] = "cosine"
    """The shape of the decay."""
    decay_from: float = 0.0
    """The start of the decay, or the end of the warm-up if that is later."""
    decay_until: float = 1.0
    """The end of the decay."""
    floor: float = 1.0
    """The learning rate multiplier after the decay. With 1, there is no decay."""
    drops: tuple[float, ...] = ()
    """The milestones at which the learning rate is multiplied by 0.1."""
    last_phase: float = 0.0
    """The length of the final phase, in which mosaic stops and YOLOX's L1 loss and late masks start."""

    def __post_init__(self) -> None:
        validate_choices(self)

    def get_last_phase_start(self, steps: int) -> int:
        """Return the step, counted from 0, at which the last phase starts."""
        return steps - round(self.last_phase * steps)

    def __call__(self, step: Array, steps: int) -> Array:
        """Return the learning rate multiplier at `step`, counted from 0, in a run of `steps`."""
        warmup_steps = 0.0
        if self.warmup:
            warmup_steps = max(self.warmup * steps, min(MIN_WARMUP_STEPS, steps / 10))
        if self.constant_warmup:
            warmup_progress = jnp.where(step < round(warmup_steps), 0.0, 1.0)
        else:
            warmup_progress = jnp.minimum((step + 1) / max(warmup_steps, 1), 1) ** self.warmup_power

        decay_start = max(self.decay_from * steps, warmup_steps)
        decay_steps = max(self.decay_until * steps - decay_start, 1)
        decay_progress = jnp.clip((step + 1 - decay_start) / decay_steps, 0, 1)
        if self.decay == "cosine":
            remaining = (1 + jnp.cos(jnp.pi * decay_progress)) / 2
        else:
            remaining = 1 - decay_progress

        milestone_count = sum(step >= round(milestone * steps) for milestone in self.drops)
        warmup_factor = self.warmup_from + (1 - self.warmup_from) * warmup_progress
        decay_factor = self.floor + (1 - self.floor) * remaining
        return warmup_factor * decay_factor * 0.1**milestone_count


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """SGD or AdamW, with weight decay, gradient clipping and per-group learning rates."""

    kind: Literal["sgd", "nesterov", "adamw"]
    """The algorithm: SGD with momentum, SGD with Nesterov momentum, or AdamW."""
    rate: float
    """The peak learning rate."""
    rate_batch: int | None = None
    """The batch size that `rate` refers to. If set, the linear scaling rule applies."""
    backbone_rate_multiplier: float = 1.0
    """The learning rate multiplier of the backbone."""
    bias_rate_multiplier: float = 1.0
    """The learning rate multiplier of biases, including those of normalization layers."""
    assigner_rate_multiplier: float = 1.0
    """The learning rate multiplier of the assigner's learned settings."""
    momentum: float = 0.9
    """SGD's momentum, or Adam's beta1."""
    weight_decay: float = 0.0
    """The weight decay coefficient, which AdamW decouples from the gradient."""
    decayed: Literal["all", "kernels", "unnormalised", "non_biases"] = "all"
    """The parameters with weight decay. "unnormalised" is all but those of normalization layers.
    The settings in `learn` never have weight decay."""
    clip: float | None = None
    """The maximum global gradient norm."""

    def __post_init__(self) -> None:
        validate_choices(self)
        require_positive(self, "rate")

    def get_peak_learning_rate(self, batch_size: int) -> float:
        """Return the learning rate where the schedule's multiplier is 1."""
        return self.rate * batch_size / (self.rate_batch or batch_size)

    def build_gradient_transformation(self) -> optax.GradientTransformation:
        """Return the transformation whose output, times the learning rate, is subtracted.

        Checkpoints store the state of the chain by position, so its order is part of the format.
        """
        transformations = []
        if self.clip:
            transformations.append(_clip_by_global_norm(self.clip))
        weight_decay = optax.add_decayed_weights(self.weight_decay, self._build_decay_mask)
        if self.kind == "adamw":
            transformations += [optax.scale_by_adam(self.momentum), weight_decay]
        else:
            momentum = optax.trace(self.momentum, nesterov=self.kind == "nesterov")
            transformations += [weight_decay, momentum]
        return optax.chain(*transformations)

    def _build_decay_mask(self, weights: Weights) -> dict[str, bool]:
        def is_decayed(name: str) -> bool:
            if name.startswith(UNCONSTRAINED_PREFIX):
                return False
            layer, _, parameter = name.rpartition(".")
            match self.decayed:
                case "kernels":
                    return parameter == "kernel"
                case "unnormalised":
                    return f"{layer}.scale" not in weights
                case "non_biases":
                    return parameter != "bias"
                case "all":
                    return True

        return {name: is_decayed(name) for name in weights}

    def get_rate_multiplier(self, name: str) -> float:
        """Return the learning rate multiplier of the parameter `name`."""
        if name.startswith((ASSIGNER_PREFIX, UNCONSTRAINED_PREFIX)):
            return self.assigner_rate_multiplier
        multiplier = self.backbone_rate_multiplier if name.startswith("params.backbone.") else 1.0
        return multiplier * self.bias_rate_multiplier if name.endswith(".bias") else multiplier


def compute_global_norm(tree: optax.Updates) -> Array:
    """Return the L2 norm of all arrays. Those too small to be sharded share one reduction."""
    arrays = jax.tree.leaves(tree)
    small_arrays = [array.ravel() for array in arrays if array.size < MIN_SHARDED_SIZE]
    large_arrays = [array for array in arrays if array.size >= MIN_SHARDED_SIZE]
    return optax.tree.norm([jnp.concatenate([jnp.zeros(0), *small_arrays]), *large_arrays])


def _clip_by_global_norm(max_norm: float) -> optax.GradientTransformation:
    """Clip with one shared factor. optax's version divides each array, in a kernel of its own."""

    def clip_gradient(gradient: optax.Updates, _weights: optax.Params | None) -> optax.Updates:
        factor = max_norm / jnp.maximum(compute_global_norm(gradient), max_norm)
        return optax.tree.scale(materialize_on_cpu(factor), gradient)

    return optax.stateless(clip_gradient)
