"""`solve_transport` against POT and ott-jax, on small dense and large sparse problems."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import ot
import scipy.sparse
import torch
from ott.geometry.geometry import Geometry
from ott.solvers import linear

import ota_jax as oj
from experiments.benchmarks import scenes
from experiments.benchmarks.peers import to_tensor
from experiments.benchmarks.timing import Timing, print_timings, time_call, time_jax, time_torch

EPSILON = 0.1
ITERATION_COUNT = 50
FORBIDDEN_COST = 1e3
"""The cost of a pair outside its row's window, for the peers that need a dense matrix."""


class Problems(NamedTuple):
    """A batch of problems in which each column demands 1."""

    cost: np.ndarray
    supply: np.ndarray
    index: np.ndarray | None
    column_count: int

    def solve(self, solver: Any, cost: jax.Array) -> oj.Plan:
        """Return our plans for `cost`."""
        return oj.solve_transport(
            cost, self.supply, solver, index=self.index, column_count=self.column_count
        )

    def to_dense(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the cost matrices with a background row, and both marginals."""
        batch_size, row_count, _ = self.cost.shape
        cost = np.zeros((batch_size, row_count + 1, self.column_count), np.float32)
        if self.index is None:
            cost[:, :-1] = self.cost
        else:
            cost[:, :-1] = FORBIDDEN_COST
            np.put_along_axis(cost[:, :-1], self.index, self.cost, axis=2)
        background = self.column_count - self.supply.sum(axis=1, keepdims=True)
        return cost, np.hstack([self.supply, background]), np.ones_like(cost[:, 0])


def make_problems(
    batch_size: int, row_count: int, column_count: int, window_size: int | None
) -> Problems:
    """Return random problems. A window is a random half of a range of adjacent columns."""
    rng = np.random.default_rng(0)
    shape = (batch_size, row_count, window_size or column_count)
    index = None
    if window_size:
        offsets = rng.random((*shape[:2], 2 * window_size)).argsort()[..., :window_size]
        index = offsets + rng.integers(0, column_count - 2 * window_size, (*shape[:2], 1))
    supply = rng.integers(1, 10 if window_size else 4, shape[:2]).astype(np.float32)
    return Problems(rng.uniform(-1, 1, shape).astype(np.float32), supply, index, column_count)


def _solve_with_ott(use_log_domain: bool, cost: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return linear.solve(
        Geometry(cost, epsilon=EPSILON),
        a,
        b,
        lse_mode=use_log_domain,
        implicit_diff=None,
        min_iterations=ITERATION_COUNT,
        max_iterations=ITERATION_COUNT,
        inner_iterations=ITERATION_COUNT,
    ).matrix


def _solve_with_pot(cost: Any, a: Any, b: Any) -> list[Any]:
    solve = partial(ot.sinkhorn, reg=EPSILON, numItermax=ITERATION_COUNT, stopThr=0, warn=False)
    return [solve(*problem) for problem in zip(a, b, cost, strict=True)]


def _solve_batch_with_pot(cost: Any, a: Any, b: Any) -> Any:
    options = dict(max_iter=ITERATION_COUNT, tol=0, method="sinkhorn", grad="autodiff")
    return ot.solve_batch(cost, EPSILON, a, b, **options).plan


def _add_gradient(solve: Callable[..., jax.Array]) -> Callable[..., Any]:
    return jax.value_and_grad(lambda *inputs: (solve(*inputs) ** 2).sum())


def time_entropic(problems: Problems, with_gradient: bool) -> list[Timing]:
    """Time our solver, whose rows are named "ours", and then each mode of the peers."""
    warnings.simplefilter("ignore", UserWarning)
    transform = _add_gradient if with_gradient else lambda solve: solve
    dense_inputs = problems.to_dense()
    timings = []
    for mode in ("unrolled", "implicit") if with_gradient else ("unrolled",):
        solver = oj.Sinkhorn(epsilon=EPSILON, rounds=ITERATION_COUNT, gradient=mode)
        solve = transform(
            lambda cost, batch, solver=solver: problems._replace(**batch).solve(solver, cost).mass
        )
        batch = jax.device_put(dict(supply=problems.supply, index=problems.index))
        timings.append(time_jax(f"ours, {mode}", solve, jnp.asarray(problems.cost), batch))
    modes = {"log domain": True}
    if not with_gradient:  # The kernel mode is the slower one, and its gradient takes gigabytes.
        modes["kernel"] = False
    for name, use_log_domain in modes.items():
        solve = transform(jax.vmap(partial(_solve_with_ott, use_log_domain)))
        timings.append(time_jax(f"ott-jax, {name}", solve, *jax.device_put(dense_inputs)))

    cost, a, b = map(to_tensor, dense_inputs)
    cost.requires_grad_(with_gradient)

    def run_pot(solve: Callable[..., Any]) -> None:
        plans = solve(cost, a, b)
        if with_gradient:
            plans = torch.stack(plans) if isinstance(plans, list) else plans
            torch.autograd.grad((plans**2).sum(), cost)

    for name, solve in ("`sinkhorn`", _solve_with_pot), ("`solve_batch`", _solve_batch_with_pot):
        timings.append(time_torch(f"POT {name}, PyTorch", partial(run_pot, solve), False))
    if not with_gradient:
        timings.append(time_call("POT `sinkhorn`, NumPy", partial(_solve_with_pot, *dense_inputs)))
    return timings


def _compare_exact(title: str, problems: Problems) -> None:
    dense_cost, a, b = (array.astype(float) for array in problems.to_dense())
    matrices = list(dense_cost)
    if problems.index is not None:
        pairs = [np.nonzero(matrix < FORBIDDEN_COST) for matrix in dense_cost]
        matrices = [
            scipy.sparse.coo_matrix((matrix[index], index))
            for matrix, index in zip(dense_cost, pairs, strict=True)
        ]

    def solve_with_pot() -> list[float]:
        return [ot.emd2(*problem, numItermax=10**8) for problem in zip(a, b, matrices, strict=True)]

    solve = partial(problems.solve, oj.ExactTransport())
    timings = [
        time_jax("ours", solve, jnp.asarray(problems.cost)),
        time_call("POT `emd2`", solve_with_pot),
    ]
    print_timings(f"Exact, {title}", timings)
    difference = np.abs(solve(problems.cost).cost - np.array(solve_with_pot())).max()
    print(f"\nThe optimal costs differ by at most {difference:.1e}.")


def benchmark_transport() -> None:
    """Compare entropic plans, their gradients and exact plans with the peers'."""
    cases = {
        "256 dense problems of 16 x 64": make_problems(256, 16, 64, None),
        "2 problems of 100 x 10,000, windows of 64": make_problems(2, 100, 10_000, 64),
    }
    for title, problems in cases.items():
        print_timings(f"Plan, {title}", time_entropic(problems, with_gradient=False))
        solver = oj.Sinkhorn(epsilon=EPSILON, rounds=ITERATION_COUNT)
        actual = problems.solve(solver, jnp.asarray(problems.cost)).dense()
        expected = jax.vmap(partial(_solve_with_ott, True))(*problems.to_dense())
        print(
            f"\nThe plans differ from ott-jax's by at most {np.abs(actual - expected).max():.1e}."
        )
        print_timings(f"Plan and gradient, {title}", time_entropic(problems, with_gradient=True))
        _compare_exact(title, problems)

    timings = []
    for object_count in 100, 1000:
        scene = scenes.make_dense_scene((672, 672), object_count, seed=3, class_count=120)
        timings.append(time_jax(f"{object_count} objects", oj.ASSIGNERS["exact-ota"].assign, scene))
    print_timings("`exact-ota` on 9,261 anchors", timings)
