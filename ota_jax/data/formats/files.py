"""The index of a data set's files, and what all readers share."""

import os
import posixpath
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from etils import epath

from ota_jax.data.dataset import AnnotationIssue, Dataset
from ota_jax.data.identity import normalize_path
from ota_jax.errors import InputError
from ota_jax.runtime import outputs, storage

MAX_FILE_SIZE = 4 << 30
"""In bytes. COCO's training annotations take a ninth of this."""
MAX_DEPTH = 12
SPLIT_NAMES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"} | {
    name: name for name in ("train", "val", "test", "trainval")
}


class Split(NamedTuple):
    """A split whose objects have not been read yet."""

    image_names: list[str]
    read: Callable[[], Dataset]


@cache
def infer_split(path: str) -> str | None:
    """Return the split named by the innermost component of `path` that names one.

    >>> infer_split("train/instances_Val2017"), infer_split("obj_train_data"), infer_split("travel")
    ('val', 'train', None)
    """
    for part in reversed(path.lower().split("/")):
        for word in re.findall("[a-z]+", part):
            if word in SPLIT_NAMES:
                return SPLIT_NAMES[word]
    return None


def read_annotation_file(path: epath.PathLike) -> bytes:
    """Return the content of a file of at most `MAX_FILE_SIZE` bytes."""
    if not storage.is_url(path) and os.stat(path).st_size > MAX_FILE_SIZE:  # noqa: PTH116
        raise InputError(f"{path}: the limit is {MAX_FILE_SIZE >> 30} GiB a file.")
    return storage.read_bytes(path)


def read_text(path: epath.PathLike) -> str:
    """Return a UTF-8 text file, without any byte order mark."""
    try:
        return read_annotation_file(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_lines(path: epath.Path) -> list[str]:
    """Return the stripped lines that are not blank."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


class FileIndex:
    """The files under `root`, by relative path. Hidden files and our own outputs are left out."""

    def __init__(self, root: epath.Path) -> None:
        self.root = root
        self.issues: list[AnnotationIssue] = []
        self.file_ids: dict[str, Hashable] = {}
        """Each file's id in the storage, which is equal for two links to it."""
        self.directories: dict[str, str] = {}
        """Each directory, by its normalized path."""
        self._prefix = f"{root}/" if root.parts else ""
        self._absolute_root_scheme = "gs:/" if storage.is_url(root) else ""
        self._absolute_root_path = str(storage.make_absolute(root)).removeprefix("gs:/")
        self._outputs: set[str] = set()
        self.add_directory("")

    def get_location(self, name: str) -> str:
        """Return the path or URL of a file. `name` may lead out of the root."""
        if name.startswith(".."):
            return self._absolute_root_scheme + posixpath.normpath(
                f"{self._absolute_root_path}/{name}"
            )
        return name if storage.is_url(name) else self._prefix + name

    def get_path(self, name: str) -> epath.Path:
        """Return `get_location` as a path object."""
        return epath.Path(self.get_location(name))

    def get_name(self, path: str) -> str:
        """Return the name of a path that is absolute, or relative to the root."""
        if storage.is_url(path) and not storage.is_url(self.root):
            return path.rstrip("/")
        absolute_path = posixpath.join(self._absolute_root_path, path.replace("gs://", "/"))
        name = posixpath.relpath(absolute_path, self._absolute_root_path)
        return "" if name == "." else name

    def list_files(self, extensions: Iterable[str]) -> list[str]:
        """Return the files whose lower-case name ends in one of `extensions`, sorted."""
        endings = tuple(extensions)
        return sorted(name for name in self.file_ids if name.lower().endswith(endings))

    def map_files[T, R](self, read: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Map a function that reads files over `items`, concurrently in a bucket."""
        return storage.map_requests(read, items, self.root)

    def warn(self, name: str, message: str) -> None:
        """Record a non-fatal issue with a file or directory."""
        self.issues.append(AnnotationIssue(str(self.get_path(name)), message, fatal=False))

    def add_directory(self, directory: str, ancestors: tuple[str, ...] = ()) -> None:
        """Index a directory recursively, following links, unless it is indexed already."""
        if self.directories.get(normalize_path(directory)) == directory:
            return None
        path = self.get_path(directory)
        real_path = storage.resolve_links(path)
        if any(f"{ancestor}/".startswith(f"{real_path.rstrip('/')}/") for ancestor in ancestors):
            return self.warn(directory, f"the link {directory} forms a cycle, and is left out")
        if len(ancestors) > MAX_DEPTH:
            return self.warn(
                directory, f"it is past the depth limit of {MAX_DEPTH}, and is left out"
            )
        try:
            entries = storage.scan_directory(path)
        except OSError as error:
            return self.warn(directory, f"it cannot be listed, and is left out: {error}")
        self.directories[normalize_path(directory)] = directory
        prefix = f"{directory}/" if directory else ""
        for entry in entries:
            if entry.name.startswith(outputs.MANIFEST_PREFIX):
                self._outputs.update(prefix + n for n in outputs.read_manifest(path / entry.name))
        for entry in entries:
            name = prefix + entry.name
            if entry.name.startswith((".", "__MACOSX")) or name in self._outputs:
                continue
            if entry.kind == "directory":
                self.add_directory(name, (*ancestors, real_path))
            elif entry.kind == "file":
                self.file_ids[name] = entry.file_id
            else:
                self.warn(name, "it is a broken link or a special file, and is left out")
        return None
