"""The files of a training run."""

import contextlib
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import jax
from etils import epath
from jax.experimental.compilation_cache import compilation_cache

from ota_jax.core.migrations import FORMAT
from ota_jax.core.serialization import flatten_defaults
from ota_jax.data.dataset import Dataset
from ota_jax.errors import require
from ota_jax.recipes.config_file import parse_json, read_config
from ota_jax.recipes.recipe import Recipe
from ota_jax.runtime import storage
from ota_jax.runtime.lock import DirectoryLock
from ota_jax.runtime.process import get_cache_directory
from ota_jax.training.distributed import run_on_all_hosts, run_on_primary
from ota_jax.weights.loading import BEST_WEIGHTS, CHECKPOINTS, FINAL_WEIGHTS

CONFIG = "config.json"
RESULT = "result.json"
METRICS = "metrics.jsonl"


def build_config(recipe: Recipe, train: Dataset, validation: Dataset) -> dict[str, Any]:
    """Return the content of `config.json`: everything that determines a run's result."""
    return {
        "format": FORMAT,
        "settings": recipe.settings()
        | {"train": train.compute_fingerprint(), "validation": validation.compute_fingerprint()},
        "classes": [category._asdict() for category in train.classes],
        "validation_images": [record.image_info.name for record in validation.records],
    }


@dataclass(frozen=True)
class RunDirectory:
    """A local directory or a bucket prefix that holds one run."""

    path: epath.Path

    def has_file(self, name: str) -> bool:
        """Return whether the run has a file or subdirectory of this name."""
        return (self.path / name).exists()

    def read_json(self, name: str) -> Any:
        """Return the content of one of the run's JSON files."""
        return parse_json(storage.read_bytes(self.path / name), self.path / name)

    def read_validation_images(self) -> list[str]:
        """Return the validation images of the stored run, or none if there is no run."""
        config = read_config(self.path / CONFIG) if self.has_file(CONFIG) else {}
        return config.get("validation_images", [])

    def validate_config(self, config: dict[str, Any], recipe: Recipe) -> None:
        """Refuse a directory that holds another run, or files that this run would overwrite."""
        path = self.path
        if not self.has_file(CONFIG):
            existing = list(
                filter(self.has_file, (CHECKPOINTS, RESULT, METRICS, BEST_WEIGHTS, FINAL_WEIGHTS))
            )
            require(
                not existing, f"{path} already holds {', '.join(existing)}. Choose another --out."
            )
            return
        stored = read_config(path / CONFIG)
        # A setting that is newer than the run had the behavior of its default.
        old = {"classes": stored["classes"]} | flatten_defaults(recipe) | stored["settings"]
        new = {"classes": config["classes"]} | config["settings"]
        changes = [
            f"{name} was {old[name]} and is now {new[name]}"
            for name in new
            if name in old and old[name] != new[name]
        ]
        require(
            not changes,
            f"{path} holds a different run: {'; '.join(changes[:12])}. Choose another --out.",
        )

    @contextlib.contextmanager
    def lock(self, config: dict[str, Any], recipe: Recipe) -> Generator[Callable[[], None]]:
        """Exclude other jobs and write `config`. All hosts must call it.

        Yields:
            A function that raises `InputError` if the lock has been lost.
        """
        lock = DirectoryLock(self.path)

        def acquire_lock() -> None:
            stack.enter_context(lock)
            self.validate_config(config, recipe)
            if not self.has_file(CONFIG):
                storage.write_json(self.path / CONFIG, config)

        with contextlib.ExitStack() as stack:
            run_on_primary(acquire_lock)
            run_on_all_hosts(self._validate_shared)
            stack.enter_context(self._share_compilation_cache())
            yield lock.verify_ownership

    def _validate_shared(self) -> None:
        require(
            self.has_file(CONFIG),
            f"{self.path} is not shared with host 0. --out must be on a shared file system or in a "
            "bucket.",
        )

    @contextlib.contextmanager
    def _share_compilation_cache(self) -> Generator[None]:
        """Move the default cache into a multi-host run, because only process 0 writes entries."""
        is_default = jax.config.jax_compilation_cache_dir == str(get_cache_directory())
        if jax.process_count() == 1 or not is_default:
            yield
            return
        xla_caches = jax.config.jax_persistent_cache_enable_xla_caches
        # XLA writes its autotuning cache itself, and cannot open a URL.
        _configure_compilation_cache(self.path / "compilation_cache", xla_caches="none")
        try:
            yield
        finally:
            _configure_compilation_cache(get_cache_directory(), xla_caches)


def _configure_compilation_cache(directory: epath.PathLike, xla_caches: str | None) -> None:
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_enable_xla_caches", xla_caches)
    compilation_cache.reset_cache()


def read_metrics(directory: epath.Path) -> list[dict[str, Any]]:
    """Return the records of `metrics.jsonl`, without a last line that a crash truncated."""
    path = directory / METRICS
    lines = storage.read_bytes(path).split(b"\n")[:-1] if path.exists() else []
    return [
        parse_json(line, f"{path}, line {line_number},")
        for line_number, line in enumerate(lines, 1)
        if line.strip()
    ]
