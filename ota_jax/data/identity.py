"""An image's identity is its path from the data set's root. These functions compare such paths."""

import posixpath
import re
import unicodedata
from collections.abc import Iterable


def normalize_path(path: str) -> str:
    """Return the key under which spellings of one path are equal: case, Unicode form, separators."""
    return unicodedata.normalize("NFC", path.replace("\\", "/").casefold())


def split_path(path: str) -> list[str]:
    """Return the normalized components of a path, without empty ones, `.` and `..`."""
    return [part for part in normalize_path(path).split("/") if part not in ("", ".", "..")]


def list_suffixes(path: str) -> list[str]:
    """Return a normalized path with ever fewer leading directories.

    >>> list_suffixes("./Images/val/a.jpg")
    ['images/val/a.jpg', 'val/a.jpg', 'a.jpg']
    """
    parts = split_path(path)
    return ["/".join(parts[start:]) for start in range(len(parts))]


def remove_extension(path: str) -> str:
    """Return `path` without its last extension."""
    return posixpath.splitext(path)[0]


def get_stem(path: str) -> str:
    """Return a file's name without its directories and its last extension."""
    return remove_extension(posixpath.basename(path))


def normalize_id(value: int | str) -> int | str:
    """Return an id as an integer if it is one, so that 7, "7" and "007" are equal."""
    if isinstance(value, int):
        return value
    return int(value) if re.fullmatch(r"-?[0-9]{1,18}", value.strip()) else value


def summarize_names(names: Iterable[object], limit: int = 3) -> str:
    """Return the first names of a list, and the count of the others."""
    texts = list(map(str, names))
    remainder = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + remainder
