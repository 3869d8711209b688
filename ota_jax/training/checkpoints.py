"""Orbax checkpoints: written asynchronously, and restored from the latest readable one."""

import contextlib
import itertools
import logging
import re
import sys
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from ota_jax.errors import InputError, require
from ota_jax.runtime import storage
from ota_jax.runtime.console import log_message
from ota_jax.training import distributed
from ota_jax.training.step import State

DAMAGED_DIRECTORY = "damaged_checkpoints"


class Checkpoint(NamedTuple):
    """A restored checkpoint."""

    step: int
    state: State
    counters: dict[str, int]
    """The host-side totals that were saved with the state."""


def restore_checkpoint(
    directory: epath.Path, get_abstract_state: Callable[[], State]
) -> Checkpoint | None:
    """Return the latest checkpoint that every host can read, or None if none was written.

    Later, damaged checkpoints are moved to `damaged_checkpoints`. All hosts must call it.

    Args:
        directory: The directory that holds one subdirectory per step.
        get_abstract_state: Returns the shapes and shardings to restore to.
    """
    steps = distributed.run_on_primary(lambda: _list_steps(directory))
    if not steps:
        return None
    abstract_state = get_abstract_state()
    failures: dict[int, str] = {}
    for step in steps:
        try:
            checkpoint = distributed.run_on_all_hosts(
                lambda step=step: _read_checkpoint(directory, step, abstract_state)
            )
        except InputError as error:
            failures[step] = str(error)
            continue
        distributed.run_on_primary(lambda: _move_damaged_checkpoints(directory, failures))
        shardings = jax.tree.map(lambda array: array.sharding, abstract_state)
        state = jax.tree.map(
            lambda array, abstract: (
                jax.random.wrap_key_data(array, dtype=abstract.dtype)
                if _is_random_key(abstract)
                else array
            ),
            distributed.copy_to_devices(checkpoint.state, shardings),
            abstract_state,
        )
        return checkpoint._replace(state=state)
    raise InputError(
        f"{failures[steps[0]]} No earlier checkpoint is readable, and nothing was changed. "
        f"To restart from step 0, move {directory} away."
    )


def _list_steps(directory: epath.Path) -> list[int]:
    """Return the committed steps, latest first."""
    if not directory.exists():
        return []
    paths = [path for path in directory.iterdir() if path.name.isdecimal()]
    if storage.is_url(directory):  # Locally, the rename to a bare number is the commit.
        paths = [path for path in paths if (path / "commit_success.txt").exists()]
    return sorted((int(path.name) for path in paths), reverse=True)


def read_state(directory: epath.Path, step: int) -> State:
    """Return the state at a step as NumPy arrays, without knowing the recipe."""
    steps = _list_steps(directory)
    require(step in steps, f"{directory} has no step {step}. It has: {sorted(steps) or 'none'}.")
    return _read_checkpoint(directory, step, None).state


def _read_checkpoint(directory: epath.Path, step: int, abstract_state: State | None) -> Checkpoint:
    """Read a whole checkpoint into host memory, with no barrier that a failure could block."""
    path = storage.make_absolute(directory / str(step))
    context = ocp.Context()
    context.multiprocessing.active_processes = {jax.process_index()}
    context.multiprocessing.primary_host = jax.process_index()
    try:
        with context, _silence_orbax():
            shapes = (
                _get_stored_fields(abstract_state)
                if abstract_state
                else ocp.metadata(path).metadata
            )
            template = jax.tree.map(lambda array: np.empty(array.shape, array.dtype), shapes)
            fields: Any = ocp.load(path, template)
            counters: Any = ocp.checkpointables_metadata(path).custom_metadata
    except Exception as error:  # The type depends on which file is damaged.
        raise InputError(f"The checkpoint {path} is damaged: {_get_cause(error)}.") from error
    empty_state = abstract_state or State._make({} for _ in State._fields)
    return Checkpoint(step, empty_state._replace(**fields), counters or {})


def _move_damaged_checkpoints(directory: epath.Path, failures: dict[int, str]) -> None:
    for step, message in failures.items():
        names = itertools.chain([str(step)], (f"{step}-{n}" for n in itertools.count(2)))
        candidates = (directory.parent / DAMAGED_DIRECTORY / name for name in names)
        destination = next(path for path in candidates if not path.exists())
        storage.move_directory(directory / str(step), destination)
        log_message(f"{message} It is kept in {destination}.")


class CheckpointWriter(contextlib.AbstractContextManager["CheckpointWriter"]):
    """Saves states, and keeps the latest `keep`. Leaving the `with` block waits for the last."""

    def __init__(self, directory: epath.Path, keep: int) -> None:
        self._directory = directory
        self._keep = keep
        self._pending_save: Any = None

    def __enter__(self) -> Self:
        policy: Any = ocp.training.preservation_policies.LatestN(self._keep)
        with self._translate_errors(), contextlib.ExitStack() as stack:
            stack.enter_context(_silence_orbax())
            self._checkpointer = ocp.training.Checkpointer(
                self._directory, preservation_policy=policy, cleanup_tmp_directories=True
            )
            stack.callback(self._checkpointer.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._translate_errors(), self._stack:
            self._wait_for_save()

    def save(self, step: int, state: State, counters: dict[str, int]) -> None:
        """Copy `state` off the devices, and start writing it with the host-side `counters`."""
        metadata: Any = counters
        with self._translate_errors():
            self._wait_for_save()
            self._pending_save = self._checkpointer.save_async(
                step, _get_stored_fields(state), force=True, custom_metadata=metadata
            )

    def _wait_for_save(self) -> None:
        # Orbax holds a thread and three open files per save, until its result is requested.
        pending_save, self._pending_save = self._pending_save, None
        if pending_save:
            pending_save.result()

    @contextlib.contextmanager
    def _translate_errors(self) -> Generator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise OSError(
                f"A checkpoint could not be written to {self._directory}; earlier ones are intact. "
                f"{_get_cause(error)}."
            ) from error


@contextlib.contextmanager
def _silence_orbax() -> Generator[None]:
    """Drop the tracebacks that Orbax prints, once per array, for an error that it also raises."""
    previous_hook = sys.unraisablehook

    def is_shown(record: logging.LogRecord) -> bool:
        return record.name == "absl" and "orbax" not in record.pathname

    def report_unraisable(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("absl", "asyncio")):
            logger.addFilter(is_shown)
            stack.callback(logger.removeFilter, is_shown)
        sys.unraisablehook = report_unraisable
        yield
        # After an error the hook stays, because the abandoned reads and writes finish later.
        sys.unraisablehook = previous_hook


def _get_cause(error: BaseException) -> str:
    """Return the first line of the root cause, without TensorStore's bracketed specifications."""
    while error.__cause__ is not None:
        error = error.__cause__
    return re.split(r"\n| \[(?!OS error|Errno)", str(error) or repr(error))[0].rstrip(".")


def _is_random_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _get_stored_fields(state: State) -> Any:
    """Return the non-empty fields, with an optimizer's random keys as plain integers."""

    def unwrap_key(array: Any) -> Any:
        if not _is_random_key(array):
            return array
        is_abstract = isinstance(array, jax.ShapeDtypeStruct)
        return (
            jax.eval_shape(jax.random.key_data, array)
            if is_abstract
            else jax.random.key_data(array)
        )

    fields = state._asdict().items()
    return {
        name: jax.tree.map(unwrap_key, field) for name, field in fields if jax.tree.leaves(field)
    }
