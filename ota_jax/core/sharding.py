"""Run per-image code on the device that holds the image."""

from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec
from jaxtyping import PyTree

DATA_AXIS = "data"
"""The mesh axis along which batches are sharded."""
MIN_SHARDED_SIZE = 4096
"""An array with fewer elements costs more to gather than to replicate."""


def map_devices[T](function: Callable[..., T], *batches: PyTree) -> T:
    """Call a function on each device's shard of a batch, under the mesh of `jax.set_mesh`.

    Under automatic partitioning, XLA would put collectives into solvers, and send callbacks to one host.
    """
    if jax.sharding.get_abstract_mesh().size <= 1:
        return function(*batches)
    spec = PartitionSpec(DATA_AXIS)
    return jax.shard_map(function, in_specs=spec, out_specs=spec, check_vma=False)(*batches)


def map_images[T](function: Callable[..., T], *batches: PyTree) -> T:
    """Map a function over a batch, each image on its own device."""
    return map_devices(jax.vmap(function), *batches)
