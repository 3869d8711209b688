"""Write predicted segments in COCO's panoptic format."""

from collections.abc import Sequence

import numpy as np
from etils import epath

from ota_jax.data.dataset import Category
from ota_jax.data.images import write_image
from ota_jax.geometry.detections import Detections

SEGMENT_ID_MULTIPLIER = 0x9E3779
"""Odd, so that ids are distinct modulo 2**24, and large, so that their colors differ visibly."""


def write_segments(
    path: epath.Path, detections: Detections, classes: Sequence[Category]
) -> list[dict[str, int | float | str]]:
    """Write an image's segment map as a PNG, and return its `segments_info`.

    Args:
        path: The destination.
        detections: One image's output from a panoptic model.
        classes: The classes that `detections.labels` indexes.
    """
    segment_ids = np.arange(len(detections.labels) + 1) * SEGMENT_ID_MULTIPLIER % 256**3
    colors = (segment_ids[:, None] // [1, 256, 256**2] % 256).astype(np.uint8)
    id_indices = np.asarray(detections.segments) + 1  # Index 0 is void.
    write_image(path, colors[id_indices])
    areas = np.bincount(id_indices.ravel())
    return [
        {
            "id": int(segment_ids[index + 1]),
            "category_id": classes[int(detections.labels[index])].id,
            "area": int(areas[index + 1]),
            "score": float(detections.scores[index]),
        }
        for index in np.flatnonzero(areas[1:])
    ]
