"""The device mesh, the shardings of a run's arrays, and agreement between hosts."""

from collections.abc import Callable
from typing import Any

import jax
import msgspec
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from ota_jax.core.sharding import DATA_AXIS, MIN_SHARDED_SIZE
from ota_jax.errors import InputError
from ota_jax.runtime.storage import is_storage_error


def is_primary_process() -> bool:
    """Return whether this is the process that writes logs and results."""
    return jax.process_index() == 0


def create_mesh() -> Mesh:
    """Return a one-axis mesh of all devices, in process order.

    Each host then owns one contiguous range of the batch. `jax.make_mesh` orders TPU chips by
    their coordinates instead, and refuses several slices or GPU nodes.
    """
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    return Mesh(np.array(devices), (DATA_AXIS,), axis_types=(AxisType.Auto,))


def get_replicated_sharding(mesh: Mesh | AbstractMesh) -> NamedSharding:
    """Return the sharding that gives every device a full copy."""
    return NamedSharding(mesh, PartitionSpec())


def get_state_shardings(state: Any, mesh: Mesh, shard: bool) -> Any:
    """Return a sharding for each array: replicated or, if `shard`, split as in FSDP."""

    def get_sharding(array: jax.ShapeDtypeStruct) -> NamedSharding:
        axes = [axis for axis, length in enumerate(array.shape) if length % mesh.size == 0]
        if not shard or not axes or array.size < MIN_SHARDED_SIZE:
            return get_replicated_sharding(mesh)
        return NamedSharding(mesh, PartitionSpec(*[None] * axes[-1], DATA_AXIS))

    return jax.tree.map(get_sharding, state)


def create_global_batch[T](local_batch: T, mesh: Mesh) -> T:
    """Concatenate the hosts' batches in process order, leaving each shard on its own host."""
    return multihost_utils.host_local_array_to_global_array(
        local_batch, mesh, PartitionSpec(DATA_AXIS)
    )


def copy_to_devices[T](arrays: T, shardings: Any) -> T:
    """Shard NumPy arrays of which every host has the same full copy, without communication."""
    return jax.tree.map(
        lambda array, sharding: jax.make_array_from_callback(
            array.shape, sharding, array.__getitem__
        ),
        arrays,
        shardings,
    )


def copy_to_host[T](arrays: T, mesh: Mesh) -> T:
    """Return full NumPy copies, on every host."""
    replicated = jax.device_put(arrays, get_replicated_sharding(mesh))
    return jax.tree.map(np.copy, jax.device_get(replicated))


def gather_from_hosts(value: Any) -> list[Any]:
    """Return every host's JSON-compatible `value`, in process order. All hosts must call it."""
    if jax.process_count() == 1:
        return [value]
    message = msgspec.json.encode(value)
    max_length = int(multihost_utils.process_allgather(np.int32(len(message))).max())
    padded_length = 1 << max(max_length.bit_length(), 10)  # Each length is compiled.
    buffer = np.frombuffer(message.ljust(padded_length), np.uint8)
    return [msgspec.json.decode(row.tobytes()) for row in multihost_utils.process_allgather(buffer)]


def run_on_all_hosts[T](function: Callable[[], T]) -> T:
    """Call `function` on every host. An input or storage error on one is raised on all.

    Without this, the other hosts would block in their next collective.
    """
    try:
        result = function()
    except Exception as error:
        if isinstance(error, InputError) or is_storage_error(error):
            gather_from_hosts([isinstance(error, InputError), str(error)])
        raise
    for process_index, failure in enumerate(gather_from_hosts(None)):
        if failure is not None:
            is_input_error, message = failure
            raise (InputError if is_input_error else OSError)(f"Host {process_index}: {message}")
    return result


def run_on_primary[T](function: Callable[[], T]) -> T:
    """Call `function` on process 0, and give all hosts its JSON-compatible result or its error."""
    result = run_on_all_hosts(lambda: function() if is_primary_process() else None)
    return gather_from_hosts(result)[0]
