"""The grouped reductions of wide rows, against a full sort."""

import numpy as np
import pytest

import ota_jax as oj
from ota_jax.assignment.methods.simota import _find_first_minimum
from ota_jax.solvers.top_k import GROUP_SIZE


@pytest.mark.parametrize("width", [7, 359, 360, 365, 6007])
def test_dynamic_k_sums_the_largest_values_at_any_position(width):
    iou = np.random.default_rng(width).integers(0, 33, (4, width)) / 64
    iou[1, -3:] = 1  # The remainder, which is in no group.
    iou[2, :: max(width // GROUP_SIZE, 1)] = 1  # One group.
    iou[3, :10] = 1  # Ten groups.
    expected = np.sort(iou, axis=1)[:, -10:].sum(axis=1).astype(int).clip(1)
    np.testing.assert_array_equal(oj.DynamicK(10)(np.float32(iou)), expected)


def test_first_minimum_equals_argmin_with_ties_and_infinite_columns():
    cost = np.random.default_rng(0).integers(0, 3, (6, 50)).astype(np.float32)
    cost[:, :2] = np.inf
    cost[4, 1] = 7
    np.testing.assert_array_equal(_find_first_minimum(cost), cost.argmin(axis=0))
