"""Make sure that a command replaces only the files that it wrote itself."""

import contextlib
from collections.abc import Iterable

import msgspec
from etils import epath

from ota_jax.errors import require
from ota_jax.runtime import storage

MANIFEST_PREFIX = ".ota-jax-"


def read_manifest(path: epath.Path) -> dict[str, int | None]:
    """Return the checksum of each file in a manifest, or None for one still being written."""
    try:
        return msgspec.json.decode(storage.read_bytes(path), type=dict[str, int | None])
    except (FileNotFoundError, msgspec.DecodeError):
        return {}


class OutputDirectory(contextlib.AbstractContextManager["OutputDirectory"]):
    """Records a command's files in a hidden manifest, which is completed on leaving the block."""

    def __init__(self, path: epath.Path, command: str) -> None:
        self.path = path
        self._command = command
        self._manifest_path = path / f"{MANIFEST_PREFIX}{command}.json"
        self._manifest = read_manifest(self._manifest_path)

    def reserve(self, names: Iterable[str], *, is_own: bool = False) -> None:
        """Raise `InputError` if any of these files exists and is not this command's own output.

        Args:
            names: Paths relative to the directory.
            is_own: Whether the directory holds a stored run of this command. If that has no
                manifest, the existing files count as its own.
        """
        names = list(names)
        for name, checksum in zip(names, self._compute_checksums(names), strict=True):
            is_recorded = name in self._manifest and self._manifest[name] in (None, checksum)
            require(
                checksum is None or is_recorded or (is_own and not self._manifest),
                f"{self.path / name} would be overwritten, and is not an unchanged result of "
                f"`ota-jax {self._command}`. Choose another --out, or delete it.",
            )
        self._manifest |= dict.fromkeys(names)
        storage.write_json(self._manifest_path, self._manifest)

    def is_unchanged(self, name: str) -> bool:
        """Return whether a file is still as this command wrote it."""
        return name in self._manifest and [self._manifest[name]] == [
            *self._compute_checksums([name])
        ]

    def __exit__(self, *_: object) -> None:
        names = [name for name, checksum in self._manifest.items() if checksum is None]
        if not names:
            return
        checksums = self._manifest | dict(zip(names, self._compute_checksums(names), strict=True))
        if written := {name: value for name, value in checksums.items() if value is not None}:
            storage.write_json(self._manifest_path, written)
        else:
            self._manifest_path.unlink(missing_ok=True)

    def _compute_checksums(self, names: list[str]) -> Iterable[int | None]:
        def compute_checksum(name: str) -> int | None:
            try:
                return storage.compute_checksum(self.path / name)
            except FileNotFoundError:
                return None

        return storage.map_requests(compute_checksum, names, self.path)
