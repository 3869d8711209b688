"""Timing and peak-memory measurement for JAX and PyTorch calls."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import filelock
import jax

LOCK_VARIABLE = "OTA_JAX_TIMING_LOCK"
"""Names a lock file, for processes that share a device and must not time calls at once."""


class Timing(NamedTuple):
    """One row of a benchmark table.

    Attributes:
        name: The row label.
        seconds: The minimum over the repeats.
        first_call_seconds: The time of the first call, including tracing and compilation.
        megabytes: The peak memory, excluding the inputs.
    """

    name: str
    seconds: float
    first_call_seconds: float
    megabytes: float | None = None


def time_call(name: str, call: Callable[[], object], min_seconds: float = 1.5) -> Timing:
    """Time `call` once as a warmup, then at least three times and for at least `min_seconds`."""

    def time_once() -> float:
        start_time = time.perf_counter()
        jax.block_until_ready(call())
        return time.perf_counter() - start_time

    time.sleep(0.3)  # The previous library's threads spin-wait, and would slow this call.
    first_call_seconds = time_once()
    durations = []
    lock_path = os.environ.get(LOCK_VARIABLE)
    with filelock.FileLock(lock_path) if lock_path else contextlib.nullcontext():
        while len(durations) < 3 or sum(durations) < min_seconds:
            durations.append(time_once())
    return Timing(name, min(durations), first_call_seconds)


def time_jax(
    name: str, function: Callable[..., object], *arguments: object, min_seconds: float = 1.5
) -> Timing:
    """Time `function(*arguments)` under `jit`, and record the memory that XLA reserves for it."""
    jax.clear_caches()
    start_time = time.perf_counter()
    compiled = jax.jit(function).lower(*arguments).compile()
    compile_seconds = time.perf_counter() - start_time
    timing = time_call(name, lambda: compiled(*arguments), min_seconds)
    memory: Any = compiled.memory_analysis()
    byte_count = memory.temp_size_in_bytes + memory.output_size_in_bytes
    return timing._replace(
        first_call_seconds=compile_seconds + timing.first_call_seconds, megabytes=byte_count / 1e6
    )


def time_torch(
    name: str, call: Callable[[], object], measure_memory: bool = True, min_seconds: float = 1.5
) -> Timing:
    """Time a PyTorch `call`, and record its peak allocation if `measure_memory`."""
    import torch

    def call_and_synchronize() -> None:
        call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    timing = time_call(name, call_and_synchronize, min_seconds)
    if not measure_memory:
        return timing
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        call_and_synchronize()
        return timing._replace(megabytes=(torch.cuda.max_memory_allocated() - initial_bytes) / 1e6)
    with torch.profiler.profile(profile_memory=True) as profile:
        call_and_synchronize()
    events: Any = profile.events()
    allocated_bytes = 0
    peak_bytes = 0
    for event in sorted(events, key=lambda event: event.time_range.start):
        allocated_bytes += event.self_cpu_memory_usage
        peak_bytes = max(peak_bytes, allocated_bytes)
    return timing._replace(megabytes=peak_bytes / 1e6)


def time_fastest_thread_count(
    name: str, call: Callable[[], object], measure_memory: bool = True
) -> Timing:
    """Time a PyTorch `call` with one thread and with all, since small operations prefer one."""
    import torch

    timings = []
    for thread_count in sorted({1, os.cpu_count() or 1}):
        torch.set_num_threads(thread_count)
        timings.append(time_torch(name, call, measure_memory and not timings))
    return timings[0]._replace(seconds=min(timing.seconds for timing in timings))


def print_row(*cells: str) -> None:
    """Print one row of a Markdown table."""
    print(f"| {' | '.join(cells)} |", flush=True)


def print_timings(title: str, timings: list[Timing]) -> None:
    """Print `timings` as a Markdown table, with ratios to the first row."""
    print(f"\n**{title}**\n\n| | ms | time ÷ first row | first call, s | peak MB |")
    print("|---|--:|--:|--:|--:|")
    for timing in timings:
        print_row(
            timing.name,
            f"{timing.seconds * 1e3:.2f}",
            f"{timing.seconds / timings[0].seconds:.2f}",
            f"{timing.first_call_seconds:.2f}",
            "" if timing.megabytes is None else f"{timing.megabytes:.1f}",
        )
