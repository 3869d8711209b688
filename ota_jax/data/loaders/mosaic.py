"""The mosaic loader, which decodes on the host and composes on the device."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ota_jax.assignment.structures import Batch
from ota_jax.core.sharding import DATA_AXIS
from ota_jax.data.loaders.base import BatchLoader, LoaderOutput, collate
from ota_jax.data.transforms.mosaic import Mosaic, compose_mosaics
from ota_jax.data.transforms.pixels import pack_rgb
from ota_jax.geometry.resizing import Size

SOURCE_STEP_OFFSETS = 0, 1, 4, 9, 11
"""A mosaic takes its images from the same row of the source batches at these step offsets, so each
image is decoded once and used five times. All pairwise differences are distinct, so two images
appear together at most once."""


@dataclass(frozen=True, kw_only=True)
class MosaicLoader(BatchLoader[Mosaic]):
    """Composes each batch from several unaugmented source batches."""

    @cached_property
    def _source_padded_size(self) -> Size:
        """A size that contains every image that `load_example` returns."""
        sizes = {record.image_info.size for record in self.dataset.records}
        loaded_sizes = [np.minimum(size, self.max_resize.get_scaled_size(size)) for size in sizes]
        height, width = np.max(loaded_sizes, axis=0)
        return int(height), int(width)

    @cached_property
    def _source_slots(self) -> int:
        return max(1, *(len(record.labels) for record in self.dataset.records))

    def read_step(self, step: int) -> Batch:
        dataset_indices = self.get_dataset_indices(step)[self.local_indices]
        examples = [self.load_example(index)._replace(segments=None) for index in dataset_indices]
        return collate(examples, self._source_padded_size, self._source_slots)

    def assemble_batches(self, prefetched: Iterator[Batch], start: int) -> Iterator[LoaderOutput]:
        offsets = SOURCE_STEP_OFFSETS[: self.augmentation.source_image_count]
        sharding = _create_source_sharding(len(self.local_indices))
        sources = deque[Batch](maxlen=offsets[-1] + 1)
        for step, source in enumerate(prefetched, start - offsets[-1]):
            source = jax.device_put(source, sharding)
            sources.append(source._replace(images=pack_rgb(source.images)))
            if step >= start:
                yield self._compose_batch(step, [sources[offset] for offset in offsets])

    def _compose_batch(self, step: int, sources: list[Batch]) -> LoaderOutput:
        max_size, padded_size = self.select_sizes(step, self.get_dataset_indices(step))
        rng = np.random.default_rng([self.seed, 3, step])
        parameters = self.augmentation.sample_parameters(
            rng, self.batch_size, max_size, step >= self.final_phase_start
        )
        local_parameters = jax.tree.map(lambda values: values[self.local_indices], parameters)
        return compose_mosaics(sources, local_parameters, max_size, padded_size, self.slots)


def _create_source_sharding(local_batch_size: int) -> NamedSharding:
    """Shard over this host's devices. A TPU host uses its CPU, because TPU gathers are slow."""
    devices = jax.local_devices(backend="cpu" if jax.default_backend() == "tpu" else None)
    mesh = Mesh(devices[: math.gcd(local_batch_size, len(devices))], (DATA_AXIS,))
    return NamedSharding(mesh, PartitionSpec(DATA_AXIS))
