"""A run's progress output, JSON lines and TensorBoard events."""

import contextlib
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np
from etils import epath

from ota_jax.runtime.console import create_progress_bar, is_interactive, log_message
from ota_jax.runtime.storage import AppendOnlyFile
from ota_jax.training.distributed import is_primary_process
from ota_jax.training.run_directory import METRICS, read_metrics

if TYPE_CHECKING:
    from ota_jax.training.events import EventWriter


class Log(contextlib.ExitStack):
    """Only the primary process writes. Records after `start_step` are dropped on resume."""

    def __init__(self, directory: epath.Path, start_step: int, total_steps: int) -> None:
        super().__init__()
        self._directory = directory
        self._start_step = start_step
        self._total_steps = total_steps
        self._is_writer = is_primary_process()
        self._has_shown_progress = False
        history = read_metrics(directory) if self._is_writer else []
        self.records = [record for record in history if record["step"] <= start_step]

    def __enter__(self) -> Self:
        if self._is_writer:
            history = msgspec.json.Encoder().encode_lines(self.records)
            self._file = AppendOnlyFile(self._directory / METRICS, history)
            self.callback(self._file.flush)
            self._bar = self.enter_context(create_progress_bar())
            self._task = self._bar.add_task(
                "compiling", total=self._total_steps, completed=self._start_step
            )
        return self

    @cached_property
    def _events(self) -> "EventWriter":
        from ota_jax.training.events import EventWriter

        events = EventWriter(self._directory / "tensorboard", self._start_step + 1)
        self.callback(events.file.flush)
        return events

    def log_message(self, message: str) -> None:
        """Print a line above the bar."""
        if self._is_writer:
            log_message(message)

    def update_progress(self, step: int, loss: float, images_per_second: float | None) -> None:
        """Advance the bar. Piped output gets the first update as a line at once."""
        if not self._is_writer:
            return
        speed = f", {images_per_second:.0f} images/s" if images_per_second else ""
        description = f"loss {loss:.3f}{speed}"
        self._bar.update(self._task, completed=step, description=description)
        if not self._has_shown_progress and not is_interactive():
            log_message(f"{description}: {step}/{self._total_steps}")
        self._has_shown_progress = True

    def write_metrics(self, step: int, values: dict[str, Any]) -> None:
        """Append a record."""
        if not self._is_writer:
            return
        self.records.append({"step": step} | values)
        self._file.append(msgspec.json.encode(self.records[-1]) + b"\n")
        self._events.write_scalars(step, values)

    def write_image(self, step: int, name: str, image: np.ndarray) -> None:
        """Send an RGB image to TensorBoard."""
        if self._is_writer:
            self._events.write_image(step, name, image)

    def flush(self) -> None:
        """Return once all records are stored, so that a checkpoint is never ahead of them."""
        if self._is_writer:
            self._file.flush()
