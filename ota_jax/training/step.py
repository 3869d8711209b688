"""The training step: one pure function for every detector and assigner."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import PyTree

from ota_jax.assignment.structures import Assignment, Batch
from ota_jax.core.barriers import materialize_on_cpu
from ota_jax.core.dtypes import use_full_precision
from ota_jax.core.loss_terms import LossTerms, total_loss
from ota_jax.detectors.base import Detector, Weights, flatten_variables, unflatten_variables
from ota_jax.errors import require
from ota_jax.layers.basic import BatchNorm
from ota_jax.recipes.optimizer import Optimizer, compute_global_norm
from ota_jax.recipes.recipe import Recipe
from ota_jax.training import learned_settings
from ota_jax.training.feature_cache import intercept_encoder

EMA_WARMUP_STEPS = 2000
"""The time constant with which the EMA decay rises to `Recipe.average`."""

type Metrics = dict[str, Array]


class State(NamedTuple):
    """The content of a checkpoint. Batches and random keys are derived from `step` and `seed`."""

    step: Array
    seed: Array
    trained: Weights
    """The trainable parameters."""
    fixed: Weights
    """The variables without a gradient: frozen layers, BatchNorm's running statistics, and the
    constrained values of `Recipe.learn`."""
    optimizer: optax.OptState
    average: Weights
    """The EMA of the weights, or empty."""
    skipped: Array
    """The number of steps that were skipped because the loss or gradient was not finite."""
    skipped_in_a_row: Array


class ForwardOutput(NamedTuple):
    """The auxiliary output of the loss function."""

    terms: LossTerms
    counts: Metrics
    batch_statistics: Weights


@dataclass(frozen=True)
class Trainer:
    """The pure training functions of a recipe that is resolved for its data set."""

    recipe: Recipe
    rematerialize: bool = False
    """Whether the backward pass recomputes all but convolutions and matrix products."""
    platform: str = field(default_factory=jax.default_backend)
    """The platform that the step is compiled for, which resolves `precision="auto"`."""

    def _is_frozen(self, name: str) -> bool:
        return any(_matches_pattern(name, pattern) for pattern in self.recipe.freeze)

    def _build_optimizer(self) -> optax.GradientTransformationExtraArgs:
        optimizer = self.recipe.optimizer
        if isinstance(optimizer, Optimizer):
            optimizer = optimizer.build_gradient_transformation()
        return optax.with_extra_args_support(optimizer)

    def _get_update_scale(self, name: str) -> float:
        """Return the factor of a weight's update. A user's transformation has the sign built in."""
        optimizer = self.recipe.optimizer
        return -optimizer.get_rate_multiplier(name) if isinstance(optimizer, Optimizer) else 1.0

    def init_state(self, weights: Weights, seed: int | Array) -> State:
        """Return the state before the first step."""
        recipe = self.recipe
        for pattern in recipe.freeze:
            layers = ", ".join(dict.fromkeys(name.split(".")[1] for name in weights))
            require(
                any(_matches_pattern(name, pattern) for name in weights),
                f"No layer matches {pattern!r} in freeze. The top-level layers are: {layers}.",
            )
        unfrozen = {name: value for name, value in weights.items() if not self._is_frozen(name)}
        trained = {name: value for name, value in unfrozen.items() if name.startswith("params.")}
        require(trained, "Every layer is frozen, so there is nothing to train.")
        fixed = {name: value for name, value in weights.items() if name not in trained}
        trained |= learned_settings.init_assigner_parameters(recipe)
        fixed |= learned_settings.compute_constrained_variables(recipe, trained)
        return State(
            step=jnp.int32(0),
            seed=jnp.int32(seed),
            trained=trained,
            fixed=fixed,
            optimizer=self._build_optimizer().init(trained),
            average=unfrozen if recipe.average else {},
            skipped=jnp.int32(0),
            skipped_in_a_row=jnp.int32(0),
        )

    def step(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        """Apply one update. If the loss or gradient is not finite, all devices skip it."""
        recipe = self.recipe
        with use_full_precision(recipe.get_dtype(self.platform)):
            gradient, output = self.compute_gradient(state, batch)
        loss = total_loss(output.terms)
        # The barriers let weights of one shape share their kernels, which shortens compilation.
        gradient = materialize_on_cpu(gradient)
        gradient_norm = compute_global_norm(gradient)
        is_finite, learning_rate, decay = materialize_on_cpu(
            (
                jnp.isfinite(loss + gradient_norm),
                recipe.get_learning_rate(state.step),
                (recipe.average or 0) * (1 - jnp.exp(-(state.step + 1) / EMA_WARMUP_STEPS)),
            )
        )
        updates, optimizer_state = self._build_optimizer().update(
            gradient, state.optimizer, state.trained, value=loss
        )
        updates = cast(Weights, updates)
        step_sizes = {name: learning_rate * self._get_update_scale(name) for name in updates}
        step_sizes = materialize_on_cpu(step_sizes)
        trained = {
            name: value + step_sizes[name] * updates[name] for name, value in state.trained.items()
        }
        fixed = state.fixed | output.batch_statistics
        fixed |= learned_settings.compute_constrained_variables(recipe, trained)
        updated = dict(trained=trained, fixed=fixed, optimizer=optimizer_state)
        unchanged = {name: getattr(state, name) for name in updated}
        updated = materialize_on_cpu(optax.tree.where(is_finite, updated, unchanged))
        weights = updated["trained"] | updated["fixed"]
        average = {
            name: decay * previous + (1 - decay) * weights[name]
            for name, previous in state.average.items()
        }
        state = state._replace(
            **updated,
            average=optax.tree.where(is_finite, average, state.average),
            step=state.step + 1,
            skipped=state.skipped + ~is_finite,
            skipped_in_a_row=jnp.where(is_finite, 0, state.skipped_in_a_row + 1),
        )
        learned_values = learned_settings.get_learned_values(state.trained, state.fixed)
        return state, {
            "loss": loss,
            **{f"loss_{name}": term.value for name, term in output.terms.items()},
            "rate": learning_rate,
            "gradient_norm": gradient_norm,
            **_normalize_by_object_count(output.counts),
            **learned_settings.summarize_values(learned_values),
            "skipped": state.skipped,
            "skipped_in_a_row": state.skipped_in_a_row,
        }

    def compute_gradient(self, state: State, batch: Batch) -> tuple[Weights, ForwardOutput]:
        """Return the gradient of the global batch's loss, accumulated over its microbatches."""
        microbatch_count = self.recipe.accumulate
        if microbatch_count == 1:
            return self._compute_microbatch_gradient(state, batch, 0, None)

        # A microbatch takes every nth image, so that it stays sharded over all devices.
        def split_batch_axis(array: Array) -> Array:
            return array.reshape(-1, microbatch_count, *array.shape[1:]).swapaxes(0, 1)

        microbatches = jax.tree.map(split_batch_axis, batch), jnp.arange(microbatch_count)
        # The loss normalizers depend on the assignments of all microbatches, hence a first pass.
        global_terms = jax.lax.map(
            lambda inputs: self.run_forward_pass(state, *inputs).terms, microbatches
        )

        def accumulate_gradient(
            total: Weights, inputs: tuple[Batch, Array]
        ) -> tuple[Weights, ForwardOutput]:
            gradient, output = self._compute_microbatch_gradient(state, *inputs, global_terms)
            return optax.tree.add(total, gradient), output

        zeros = optax.tree.zeros_like(state.trained)
        gradient, output = jax.lax.scan(accumulate_gradient, zeros, microbatches)
        statistics = jax.tree.map(lambda array: array.mean(axis=0), output.batch_statistics)
        return gradient, output._replace(batch_statistics=statistics)

    def _compute_microbatch_gradient(
        self, state: State, batch: Batch, index: int | Array, global_terms: LossTerms | None
    ) -> tuple[Weights, ForwardOutput]:
        def compute_loss(trained: Weights) -> tuple[Array, ForwardOutput]:
            output = self.run_forward_pass(state._replace(trained=trained), batch, index)
            terms = output.terms
            if global_terms is not None:
                terms = {name: term.embed_in(global_terms[name]) for name, term in terms.items()}
            return total_loss(terms), output

        if self.rematerialize:
            policy = jax.checkpoint_policies.dots_saveable
            compute_loss = jax.checkpoint(compute_loss, policy=policy)
        return jax.grad(compute_loss, has_aux=True)(state.trained)

    def run_forward_pass(
        self, state: State, batch: Batch, microbatch_index: int | Array
    ) -> ForwardOutput:
        """Return the loss terms and the statistics of one microbatch."""
        recipe = self.recipe
        variables = unflatten_variables(
            _exclude_prefixes(
                state.trained | state.fixed, learned_settings.ASSIGNER_VARIABLE_PREFIXES
            )
        )
        assigner = learned_settings.build_assigner(recipe, state.trained)
        key = jax.random.fold_in(
            jax.random.key(state.seed), state.step * recipe.accumulate + microbatch_index
        )
        batch = batch._replace(images=batch.images.astype(recipe.get_dtype(self.platform)))
        is_final_phase = state.step >= recipe.last_phase_start
        compute_losses: Callable[..., Any] = nn.apply(
            recipe.detector.losses, recipe.detector.network(), mutable=["batch_stats"]
        )

        def get_features(run_encoder: Callable[[], PyTree]) -> PyTree:
            return run_encoder() if batch.features is None else batch.features

        with (
            nn.intercept_methods(self._freeze_batch_norm),
            intercept_encoder(recipe.detector, get_features),
        ):
            (terms, assignment), mutated = compute_losses(
                variables, batch, assigner, is_final_phase, rngs={"dropout": key}
            )
        statistics = {
            name: value
            for name, value in flatten_variables(mutated).items()
            if not self._is_frozen(name)
        }
        return ForwardOutput(terms, _count_assignments(assignment, batch), statistics)

    def _freeze_batch_norm[T](
        self,
        method: Callable[..., T],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        context: nn.module.InterceptorContext,
    ) -> T:
        """Make the BatchNorm of frozen layers use its running statistics, as at inference."""
        if isinstance(context.module, BatchNorm) and context.method_name == "__call__":
            is_frozen = self._is_frozen(".".join(("", *context.module.path, "")))
            kwargs = kwargs | {"use_running_average": is_frozen}
        return method(*args, **kwargs)


def get_inference_weights(state: State, detector: Detector) -> Weights:
    """Return the weights to score and to save: the EMA, if there is one."""
    prefixes = (*learned_settings.ASSIGNER_VARIABLE_PREFIXES, *detector.training_only_prefixes)
    return _exclude_prefixes(state.trained | state.fixed | state.average, prefixes)


def _exclude_prefixes(weights: Weights, prefixes: tuple[str, ...]) -> Weights:
    return {name: value for name, value in weights.items() if not name.startswith(prefixes)}


def _matches_pattern(name: str, pattern: str) -> bool:
    """Return whether the weight `name`, or a layer that contains it, matches a glob pattern."""
    _, _, path = name.partition(".")
    return fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")


def _count_assignments(assignment: Assignment, batch: Batch) -> Metrics:
    return {
        "objects": batch.targets.valid.sum(),
        "positives": assignment.positives.sum(),
        "unmatched": assignment.unmatched.sum(),
        "ambiguous": assignment.ambiguous.sum(),
    }


def _normalize_by_object_count(counts: Metrics) -> Metrics:
    object_count = jnp.maximum(counts["objects"].sum(), 1)
    return {name: count.sum() / object_count for name, count in counts.items() if name != "objects"}
