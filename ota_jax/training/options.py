"""How a run is executed. The command line derives its flags from this, so it imports no JAX."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ota_jax.errors import require, require_positive

if TYPE_CHECKING:
    from ota_jax.inference.model import Model


class Callback:
    """Observes a run. Override any of the methods. They are called on process 0 only."""

    def on_start(self, step: int, settings: dict[str, Any]) -> None:
        """Called before the first step of this process.

        Args:
            step: The number of steps already done, which is above 0 on resume.
            settings: The flat settings, as in `config.json`.
        """

    def on_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Called with each record of `metrics.jsonl`, without its null values."""

    def on_evaluation(self, step: int, model: "Model", scores: dict[str, float | None]) -> None:
        """Called after each validation, with the model that was scored."""

    def on_end(self, result: dict[str, Any]) -> None:
        """Called with the content of `result.json`, once the run has finished."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a run is executed. These do not affect its result, so they can change on resume."""

    eval_every: int | None = None
    """Steps between validations. By default a fifth of the run, and at least 100."""
    save_every: int = 500
    """Steps between checkpoints."""
    keep: int = 2
    """The number of latest checkpoints to keep."""
    pictures: int = 2
    """The number of validation images whose assignment is drawn to TensorBoard."""
    workers: int = 0
    """The number of loader processes on each host. With 0, threads load the data."""
    shard_state: bool = False
    """Shard the weights, optimizer state and EMA over the devices (FSDP)."""
    rematerialise: bool = False
    """Use gradient checkpointing, which trades time for memory."""
    profile: bool = False
    """Capture steps 11 to 16 for TensorBoard's profiler or Perfetto."""
    callbacks: Sequence[Callback] = ()
    """Observers of the run."""

    def __post_init__(self) -> None:
        require_positive(self, "eval_every", "save_every", "keep")
        for name in "workers", "pictures":
            require(getattr(self, name) >= 0, f"{name} must be >= 0, got {getattr(self, name)}.")
        for callback in self.callbacks:
            require(
                isinstance(callback, Callback), f"callbacks must be Callbacks, got {callback!r}."
            )
