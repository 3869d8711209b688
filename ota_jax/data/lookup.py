"""Find a data set's images by the paths that a results file or a stored run gives."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ota_jax.data.dataset import Dataset
from ota_jax.data.formats.resolver import split_extension
from ota_jax.data.identity import list_suffixes


def find_image_indices(dataset: Dataset, names: Iterable[str]) -> dict[str, list[int]]:
    """Return the records that each name may mean: exactly one, unless it is absent or ambiguous.

    A name is an image's path from the root, or its `file_name` in a COCO file. It may also be
    relative to a directory below or above the root, or have another extension.
    """
    names = set(names)
    by_name = defaultdict[str, list[int]](list)
    by_declared_name = defaultdict[str, list[int]](list)
    for index, record in enumerate(dataset.records):
        by_name[record.image_info.name].append(index)
        by_declared_name[record.image_info.declared_name].append(index)
    for exact in by_name, by_declared_name:
        if names <= exact.keys():
            return {name: exact[name] for name in names}

    # A candidate has an offset: the directories that its path has before the name, or lacks.
    by_suffix = defaultdict[str, list[tuple[int, str]]](list)
    for index, record in enumerate(dataset.records):
        suffixes = list_suffixes(split_extension(record.image_info.name)[0])
        for suffix in suffixes:
            by_suffix[suffix].append((index, suffixes[0].removesuffix(suffix)))
    candidates: dict[str, list[tuple[int, str]]] = {}
    for name in names:
        stem, extension = split_extension(name)
        path, *suffixes = list_suffixes(stem) or [""]
        matches = by_suffix.get(path, []) + [
            (index, f"-{path.removesuffix(suffix)}")
            for suffix in suffixes
            for index, offset in by_suffix.get(suffix, ())
            if not offset
        ]
        candidates[name] = [
            (index, offset)
            for index, offset in matches
            if split_extension(dataset.records[index].image_info.name)[1] == extension
        ] or matches
    offsets = [{offset for _, offset in matches} for matches in candidates.values() if matches]
    common_offsets = set.intersection(*offsets) if offsets else set()
    return {
        name: [index for index, offset in matches if offset in common_offsets or not common_offsets]
        or by_declared_name.get(name, [])
        for name, matches in candidates.items()
    }


def get_listed_mask(dataset: Dataset, names: Iterable[str]) -> np.ndarray:
    """Return which of a data set's images are unambiguously named in `names`."""
    mask = np.zeros(len(dataset), bool)
    for indices in find_image_indices(dataset, names).values():
        mask[indices] = len({dataset.records[index].image_info.name for index in indices}) == 1
    return mask
