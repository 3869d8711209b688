"""Training batches, each a pure function of the seed and the step."""

import abc
import contextlib
import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from jax import Array

from ota_jax.assignment.structures import Batch, Targets
from ota_jax.data import images
from ota_jax.data.dataset import Dataset
from ota_jax.data.example import Example
from ota_jax.data.loaders.prefetch import prefetch
from ota_jax.data.transforms.augmentation import Augmentation, ScaleAndCrop
from ota_jax.geometry.resizing import Resize, Size

BUCKETING_BATCH_COUNT = 32
"""The number of consecutive batches whose images are regrouped by aspect ratio."""
ASPECT_RATIO_BOUNDARIES = 0.62, 0.71, 0.87, 1.15, 1.41, 1.6
STEPS_PER_SCALE = 10
MAX_CACHE_BYTES = 1 << 30
"""A dataset that is smaller than this after decoding and resizing is cached in memory."""

type LoaderOutput = tuple[Batch, np.ndarray | Array]
"""A batch, and the number of objects in each image that exceeded the slots."""


def collate(examples: list[Example], padded_size: Size, slots: int) -> Batch:
    """Pad and stack examples into a batch of NumPy arrays.

    Args:
        examples: The examples. No image may exceed `padded_size`.
        padded_size: The (height, width) of the batch.
        slots: The number of ground-truth slots per image. Further objects are dropped.
    """
    examples = [example.select(np.arange(len(example.labels)) < slots) for example in examples]
    shape = len(examples), slots
    boxes = np.zeros((*shape, 4), np.float32)
    labels = np.zeros(shape, np.int32)
    valid = np.zeros(shape, bool)
    crowd = np.zeros(shape, bool)
    for index, example in enumerate(examples):
        object_count = len(example.labels)
        boxes[index, :object_count] = example.boxes
        labels[index, :object_count] = example.labels
        valid[index, :object_count] = ~example.crowd
        crowd[index, :object_count] = example.crowd
    image_sizes = np.array([example.size for example in examples], np.float32)
    segment_maps = [example.segments for example in examples if example.segments is not None]

    # The fields are annotated as JAX arrays, but stay on the host until the training step.
    target_fields: dict[str, Any] = dict(
        boxes=boxes, labels=labels, valid=valid, crowd=crowd, image_size=image_sizes
    )
    batch_fields: dict[str, Any] = dict(
        images=images.pad_and_stack([example.image for example in examples], padded_size),
        targets=Targets(**target_fields),
        segments=images.pad_and_stack(segment_maps, padded_size, fill=-1) if segment_maps else None,
    )
    return Batch(**batch_fields)


@lru_cache(maxsize=8)
def _get_epoch_permutation(image_count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(image_count)


@dataclass(frozen=True, kw_only=True)
class BatchLoader[A: Augmentation](abc.ABC):
    """Loads one host's shard of each global batch, which is independent of the host count."""

    dataset: Dataset
    augmentation: A
    resize: Resize
    """The detector's resize rule, which `augmentation.scales` multiplies."""
    batch_size: int
    """The global batch size."""
    slots: int
    """The number of ground-truth slots per image."""
    seed: int = 0
    final_phase_start: float = np.inf
    """The zero-based step at which the final phase of training starts."""
    host_index: int = 0
    """The index of this host."""
    host_count: int = 1
    """The number of hosts."""

    @cached_property
    def _aspect_ratios(self) -> np.ndarray:
        height, width = np.array([record.image_info.size for record in self.dataset.records]).T
        return width / height

    @cached_property
    def max_resize(self) -> Resize:
        """The resize rule of the largest training scale."""
        return max(self.augmentation.get_resize_rules(self.resize), key=lambda rule: rule.short)

    @cached_property
    def _cache(self) -> dict[int, Example] | None:
        bytes_per_example = 5 * self.max_resize.short * self.max_resize.long
        return {} if bytes_per_example * len(self.dataset) < MAX_CACHE_BYTES else None

    def load_example(self, index: int) -> Example:
        """Return an example, downscaled if it exceeds the largest training scale.

        Args:
            index: The index in the dataset.
        """
        if self._cache and index in self._cache:
            return self._cache[index]
        record = self.dataset.records[index]
        size = self.max_resize.get_scaled_size(record.image_info.size)
        example = record.load(at_least=size)
        if size[0] < example.size[0] or size[1] < example.size[1]:
            example = example.resize(size)
        if self._cache is not None:
            self._cache[index] = example
        return example

    def get_dataset_indices(self, step: int) -> np.ndarray:
        """Return the dataset indices of a global batch. Each epoch contains every image once.

        Args:
            step: The zero-based training step.
        """
        window_index, batch_index = divmod(step, BUCKETING_BATCH_COUNT)
        image_count = len(self.dataset)
        window_size = BUCKETING_BATCH_COUNT * self.batch_size
        start = window_index * window_size
        stop = start + window_size
        epoch_slices = []
        for epoch in range(start // image_count, (stop - 1) // image_count + 1):
            permutation = _get_epoch_permutation(image_count, self.seed, epoch)
            epoch_start = epoch * image_count
            epoch_slices.append(permutation[max(start - epoch_start, 0) : stop - epoch_start])
        indices = np.concatenate(epoch_slices)
        if self.resize.short != self.resize.long:
            # Sorting by the exact aspect ratio would put the repeats of an image in one batch.
            buckets = np.digitize(self._aspect_ratios[indices], ASPECT_RATIO_BOUNDARIES)
            indices = indices[np.argsort(buckets, kind="stable")]
            rng = np.random.default_rng([self.seed, 1, window_index])
            batch_index = rng.permutation(BUCKETING_BATCH_COUNT)[batch_index]
        return indices.reshape(BUCKETING_BATCH_COUNT, -1)[batch_index]

    def select_sizes(self, step: int, dataset_indices: np.ndarray) -> tuple[Size, Size]:
        """Return the maximum image size and the padded size of a batch.

        Args:
            step: The zero-based training step, which determines the scale.
            dataset_indices: The global batch. Its median aspect ratio determines the shape.
        """
        rng = np.random.default_rng([self.seed, 2, step // STEPS_PER_SCALE])
        rules = self.augmentation.get_resize_rules(self.resize)
        resize = rules[rng.integers(len(rules))]
        order = np.argsort(self._aspect_ratios[dataset_indices])
        median_record = self.dataset.records[dataset_indices[order[len(order) // 2]]]
        padded_size = resize.get_padded_size(median_record.image_info.size)
        long_side = min(resize.long, max(padded_size))
        if padded_size[0] <= padded_size[1]:
            return (resize.short, long_side), padded_size
        return (long_side, resize.short), padded_size

    @property
    def local_indices(self) -> np.ndarray:
        """The rows of the global batch that belong to this host."""
        return np.arange(self.batch_size).reshape(self.host_count, -1)[self.host_index]

    @abc.abstractmethod
    def read_step(self, step: int) -> Any:
        """Run the part of a step's loading that a thread or a worker process can prefetch.

        Args:
            step: The zero-based training step.
        """

    def assemble_batches(self, prefetched: Iterator[Any], start: int) -> Iterator[LoaderOutput]:
        """Convert the results of `read_step` into batches.

        Args:
            prefetched: The results for consecutive steps.
            start: The step of the first result.
        """
        return prefetched

    def __getitem__(self, step: int) -> LoaderOutput:
        """Return this host's shard of a step's batch, and the dropped objects per image."""
        return next(self.assemble_batches(map(self.read_step, itertools.count(step)), step))

    def stream(self, start: int, stop: int, workers: int = 0) -> Generator[LoaderOutput]:
        """Yield the batches of consecutive steps, with prefetching.

        Args:
            start: The first step.
            stop: The exclusive last step.
            workers: The number of worker processes, or 0 to use threads.
        """
        # Mosaics need source batches beyond the last step.
        prefetched = prefetch(self.read_step, start, stop + BUCKETING_BATCH_COUNT, workers)
        with contextlib.closing(prefetched):
            yield from itertools.islice(self.assemble_batches(prefetched, start), stop - start)


@dataclass(frozen=True, kw_only=True)
class CropLoader(BatchLoader[ScaleAndCrop]):
    """Augments each image separately, on the host."""

    def read_step(self, step: int) -> LoaderOutput:
        dataset_indices = self.get_dataset_indices(step)
        max_size, padded_size = self.select_sizes(step, dataset_indices)
        examples = []
        for row in self.local_indices:
            rng = np.random.default_rng([self.seed, 3, step, row])
            example = self.load_example(dataset_indices[row])
            examples.append(self.augmentation(example, max_size, rng))
        dropped_counts = [max(len(example.labels) - self.slots, 0) for example in examples]
        return collate(examples, padded_size, self.slots), np.array(dropped_counts)
