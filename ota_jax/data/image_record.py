"""A compact record of the images that a model was trained on. It holds hashes, and no paths.

An image is in the record if its absolute path is. After a data set has moved, or is opened from
another root, an image is also in it if its content matches and one of the two paths from the root
ends in the other. In reorganized data, the content and the file name suffice.
"""

import base64
import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from ota_jax.data.dataset import Dataset, ImageInfo
from ota_jax.data.identity import list_suffixes
from ota_jax.runtime import storage

MAX_KEY_COUNT = 8_000_000
"""Keeps a weights file's header below safetensors' limit of 100 MB."""


def _hash_text(text: str, size: int) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=size).digest()


def _get_absolute_path_key(info: ImageInfo) -> bytes | None:
    if not isinstance(info.source, str):
        return None
    path = info.source if storage.is_url(info.source) else os.path.abspath(info.source)  # noqa: PTH100
    return _hash_text(path, 8)


def _compute_checksum(info: ImageInfo) -> bytes:
    if isinstance(info.source, str):
        return storage.compute_checksum(info.source).to_bytes(4)
    return info.checksum.to_bytes(4)


def _map_images[T](function: Callable[[ImageInfo], T], dataset: Dataset) -> list[T]:
    infos = [record.image_info for record in dataset.records]
    root = next((info.source for info in infos if isinstance(info.source, str)), "")
    return list(storage.map_requests(function, infos, root))


def record_images(dataset: Dataset) -> str:
    """Return the record of a data set's images, as Base64 text of 8-byte keys."""

    def compute_keys(info: ImageInfo) -> list[bytes | None]:
        checksum = _compute_checksum(info)
        path, *suffixes = list_suffixes(info.name) or [""]
        texts = [f"/{path}", *suffixes]
        path_key, *suffix_keys = (_hash_text(text, 4) + checksum for text in texts)
        return [path_key, _get_absolute_path_key(info), *suffix_keys]

    # Transposed, so that the limit cuts the least important kind of key first.
    columns = itertools.zip_longest(*_map_images(compute_keys, dataset))
    keys = [key for column in columns for key in column if key]
    return base64.b64encode(b"".join(keys[:MAX_KEY_COUNT])).decode()


def find_recorded_images(record: str, dataset: Dataset, is_reorganized: bool) -> np.ndarray:
    """Return which of a data set's images are in a record.

    Args:
        record: The result of `record_images`.
        dataset: The images to look up.
        is_reorganized: Whether images may have moved between directories since they were recorded.
    """
    data = base64.b64decode(record)
    checksums = defaultdict[bytes, set[bytes]](set)
    for start in range(0, len(data), 8):
        checksums[data[start : start + 4]].add(data[start + 4 : start + 8])

    def is_recorded(info: ImageInfo) -> bool:
        if (key := _get_absolute_path_key(info)) and key[4:] in checksums.get(key[:4], ()):
            return True
        suffixes = list_suffixes(info.name) or [""]
        texts = [suffixes[0], *(f"/{suffix}" for suffix in suffixes)]
        if is_reorganized:
            texts.append(suffixes[-1])
        candidates = [checksums[h] for text in texts if (h := _hash_text(text, 4)) in checksums]
        if not candidates or info.source is None:
            return False
        checksum = _compute_checksum(info)
        return any(checksum in candidate for candidate in candidates)

    return np.array(_map_images(is_recorded, dataset), bool)
