"""The annotations of a TFDS split, extracted once and cached, so that opening reads no image."""

import contextlib
import hashlib
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from array_record.python.array_record_data_source import ArrayRecordDataSource
from etils import epath
from tensorflow_datasets.proto import tf_example_pb2

from ota_jax.data import images
from ota_jax.errors import InputError
from ota_jax.runtime import storage
from ota_jax.runtime.console import create_progress_bar
from ota_jax.runtime.process import get_cache_directory

INDEX_VERSION = 1
RECORDS_PER_READ = 64


class IndexEntry(msgspec.Struct, array_like=True, gc=False):
    """One record without its pixels. The lists have one item per object, or none if absent."""

    name: str
    image_id: int | None
    size: tuple[int, int]
    checksum: int
    boxes: list[float]
    """Four values per object: `ymin, xmin, ymax, xmax`, as fractions of the image."""
    labels: list[int]
    crowd: list[int]
    areas: list[float]
    segment_ids: list[int]


def parse_features(record: bytes) -> Any:
    """Return the feature map of a serialized `tf.train.Example`."""
    messages: Any = tf_example_pb2
    return messages.Example.FromString(record).features.feature


def get_values(features: Any, name: str) -> list[Any]:
    """Return the values of a feature, or none if the record lacks it."""
    kind = features[name].WhichOneof("kind") if name in features else None
    return list(getattr(features[name], kind).value) if kind else []


def load_index(
    root: epath.Path, directory: epath.Path, shards: Sequence[Any], objects_key: str
) -> list[IndexEntry]:
    """Return the entry of each record in a split, from the cache if its files are unchanged.

    Args:
        root: `TFDS_DATA_DIR`. The index is stored there, so that other hosts find it, or in the
            user's cache directory if `root` is read-only.
        directory: The directory of the prepared version.
        shards: The split's file instructions, in order.
        objects_key: The feature that holds the objects.
    """
    files = storage.list_files(directory)
    names = ["dataset_info.json", *(epath.Path(shard.filename).name for shard in shards)]
    if missing := [name for name in names if name not in files]:
        raise InputError(f"{directory / missing[0]} is missing.")
    key = repr((INDEX_VERSION, [(name, *files[name]) for name in names]))
    file_name = f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.msgpack"
    paths = root / ".ota_jax" / file_name, epath.Path(get_cache_directory(), "tfds", file_name)
    for path in paths:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.msgpack.decode(storage.read_bytes(path), type=list[IndexEntry])
    entries = _build_index(shards, objects_key)
    data = msgspec.msgpack.encode(entries)
    for path in paths:
        with contextlib.suppress(OSError):
            storage.write_bytes(path, data)
            break
    return entries


def _build_index(shards: Sequence[Any], objects_key: str) -> list[IndexEntry]:
    def index_shard(shard: Any) -> list[IndexEntry]:
        entries = []
        with ArrayRecordDataSource([shard]) as source:
            for start in range(0, len(source), RECORDS_PER_READ):
                indices = range(start, min(start + RECORDS_PER_READ, len(source)))
                try:
                    records = source.__getitems__(indices)
                except RuntimeError as error:
                    raise InputError(f"{shard.filename} cannot be read: {error}") from None
                entries += [_parse_entry(record, objects_key) for record in records]
        return entries

    is_remote = any(storage.is_url(shard.filename) for shard in shards)
    thread_count = storage.REQUEST_THREAD_COUNT if is_remote else os.cpu_count()
    with ThreadPoolExecutor(thread_count) as pool, create_progress_bar() as bar:
        results = bar.track(
            pool.map(index_shard, shards), len(shards), description="indexing shards"
        )
        return [entry for entries in results for entry in entries]


def _parse_entry(record: bytes, objects_key: str) -> IndexEntry:
    features = parse_features(record)

    def get_column(name: str) -> list[Any]:
        return get_values(features, f"{objects_key}/{name}")

    name = get_values(features, "image/filename")[0].decode()
    image = get_values(features, "image")[0]
    return IndexEntry(
        name=name,
        image_id=next(map(int, get_values(features, "image/id")), None),
        size=images.read_size(image, name),
        checksum=zlib.crc32(image),
        boxes=get_column("bbox"),
        labels=get_column("label"),
        crowd=get_column("is_crowd") or get_column("is_difficult"),
        areas=list(map(float, get_column("area"))),
        segment_ids=get_column("id") if objects_key == "panoptic_objects" else [],
    )
