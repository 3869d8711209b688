"""Step time, throughput and input stalls."""

import statistics
import time
from collections import deque
from collections.abc import Iterator

import jax

RECENT_STEP_COUNT = 10


class StepTimer:
    """Measures the time between the completions of consecutive steps."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._last_completed_step = 0
        self._batch_shapes: set[tuple[int, ...]] = set()
        self._step_durations: deque[float] = deque(maxlen=10_000)
        self._fetch_durations: deque[float] = deque(maxlen=RECENT_STEP_COUNT)
        self._last_completion_time: float | None = None

    def fetch_batch[T](self, batches: Iterator[T]) -> T:
        """Return the next batch, and record how long the call blocked."""
        start_time = time.perf_counter()
        batch = next(batches)
        self._fetch_durations.append(time.perf_counter() - start_time)
        return batch

    def record_batch_shape(self, shape: tuple[int, ...]) -> None:
        """Record a step's batch shape. A new one is compiled, so that step is not timed."""
        if shape not in self._batch_shapes:
            self._batch_shapes.add(shape)
            self._last_completion_time = None

    def record_completion(self, step: int) -> None:
        """Record that the devices have completed all steps up to `step`."""
        if self._last_completion_time is None:
            self.restart(step)
        elif step_count := step - self._last_completed_step:
            seconds = time.perf_counter() - self._last_completion_time
            self._step_durations.extend([seconds / step_count] * step_count)
            self.restart(step)

    def restart(self, completed_step: int) -> None:
        """Time the next step from now, which excludes the work since the last completion."""
        self._last_completed_step = completed_step
        self._last_completion_time = time.perf_counter()

    @property
    def seconds_per_step(self) -> float | None:
        """The median duration, or None before the first measurement."""
        return statistics.median(self._step_durations) if self._step_durations else None

    def get_recent_metrics(self) -> dict[str, float]:
        """Return the performance metrics of the last `RECENT_STEP_COUNT` steps."""
        metrics: dict[str, float] = {"compilations": len(self._batch_shapes)}
        if durations := list(self._step_durations)[-RECENT_STEP_COUNT:]:
            seconds = statistics.mean(durations)
            metrics["images_per_second"] = self._batch_size / seconds
            metrics["data_wait"] = min(statistics.mean(self._fetch_durations) / seconds, 1)
        if memory := jax.local_devices()[0].memory_stats():
            metrics["device_gigabytes"] = memory["peak_bytes_in_use"] / 1e9
        return metrics
