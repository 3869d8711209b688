"""The gradient norm and clipping, against optax's."""

import jax
import numpy as np
import optax
import pytest

from ota_jax.core.sharding import MIN_SHARDED_SIZE
from ota_jax.recipes.optimizer import Optimizer


@pytest.mark.parametrize("sizes", [(1, 30), (MIN_SHARDED_SIZE,), (5, MIN_SHARDED_SIZE, 9000)])
@pytest.mark.parametrize("scale", [0.0, 1e-4, 10.0])
def test_clipping_equals_that_of_optax(sizes, scale):
    rng = np.random.default_rng(0)
    gradient = {f"params.{size}": np.float32(rng.normal(0, scale, (1, size))) for size in sizes}
    optimizer = Optimizer(kind="sgd", rate=1.0, clip=0.5).build_gradient_transformation()
    reference = optax.clip_by_global_norm(0.5)
    state = optimizer.init(gradient)
    actual, _ = optimizer.update(gradient, state, gradient)
    expected, reference_state = reference.update(gradient, reference.init(gradient))
    assert jax.tree.structure(state[0]) == jax.tree.structure(reference_state)
    for name in gradient:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-5)
