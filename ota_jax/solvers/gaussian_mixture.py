"""A one-dimensional mixture of two Gaussians, fitted by expectation-maximization (EM)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

# The defaults of scikit-learn's `tol`, `max_iter` and `reg_covar`.
TOLERANCE = 1e-3
MAX_ITERATIONS = 100
VARIANCE_REGULARIZATION = 1e-6


class _EMState(NamedTuple):
    log_joint: Float[Array, "2 n"]
    """The logarithm of each component's weighted density at each value."""
    log_likelihood: Float[Array, ""]
    """The mean over the valid values."""
    log_likelihood_change: Float[Array, ""]
    iteration: Int[Array, ""]


def select_low_cost_component(values: Float[Array, " n"]) -> Bool[Array, " n"]:
    """Fit the mixture, and select the values up to the most likely sample of the lower component.

    The means are initialized to the minimum and the maximum value. If no sample belongs to the
    lower component, all finite values are selected.

    Args:
        values: The samples. Non-finite values are padding, and are never selected.

    >>> select_low_cost_component(jnp.array([1.0, 1.1, 1.3, 8.0, 9.0, jnp.inf])).tolist()
    [True, True, False, False, False, False]
    """
    valid_mask = jnp.isfinite(values)
    samples = jnp.where(valid_mask, values, 0)
    sample_count = jnp.maximum(valid_mask.sum(), 1)

    def compute_log_joint(weight: Array | float, mean: Array, variance: Array | float) -> Array:
        return jnp.log(weight) + jax.scipy.stats.norm.logpdf(samples, mean, jnp.sqrt(variance))

    def should_continue(state: _EMState) -> Array:
        is_improving = state.log_likelihood_change >= TOLERANCE
        return is_improving & (state.iteration < MAX_ITERATIONS) & (sample_count > 1)

    def run_em_step(state: _EMState) -> _EMState:
        log_density = jnp.logaddexp(*state.log_joint)
        responsibilities = jnp.where(valid_mask, jnp.exp(state.log_joint - log_density), 0)
        component_counts = responsibilities.sum(axis=1, keepdims=True) + 1e-15
        mean = (responsibilities * samples).sum(axis=1, keepdims=True) / component_counts
        squared_error = (responsibilities * (samples - mean) ** 2).sum(axis=1, keepdims=True)
        variance = squared_error / component_counts + VARIANCE_REGULARIZATION
        log_likelihood = jnp.where(valid_mask, log_density, 0).sum() / sample_count
        return _EMState(
            log_joint=compute_log_joint(component_counts / sample_count, mean, variance),
            log_likelihood=log_likelihood,
            log_likelihood_change=jnp.abs(log_likelihood - state.log_likelihood),
            iteration=state.iteration + 1,
        )

    min_value = samples.min(where=valid_mask, initial=1e18)
    max_value = samples.max(where=valid_mask, initial=-1e18)
    initial_mean = jnp.stack([min_value, max_value])[:, None]
    infinity = jnp.full((), jnp.inf, samples.dtype)
    initial_state = _EMState(
        log_joint=compute_log_joint(0.5, initial_mean, 1.0),
        log_likelihood=-infinity,
        log_likelihood_change=infinity,
        iteration=jnp.int32(0),
    )
    log_joint = jax.lax.while_loop(should_continue, run_em_step, initial_state).log_joint
    in_low_component = valid_mask & (log_joint[0] >= log_joint[1])
    mode_index = jnp.where(in_low_component, jnp.logaddexp(*log_joint), -jnp.inf).argmax()
    return valid_mask & (~in_low_component.any() | (values <= values[mode_index]))
