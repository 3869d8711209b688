"""A seeded synthetic dataset: colored shapes on two background textures, with boxes and masks."""

from collections.abc import Callable
from functools import cache, partial

import cv2
import numpy as np

from ota_jax.data.builder import ObjectColumns, build_dataset
from ota_jax.data.dataset import Category, Dataset, ImageInfo

IMAGE_SIDE = 128
MAX_SHAPES = 8
MAX_PLACEMENT_ATTEMPTS = 12
SPLITS = {"train": (20_000, 1), "val": (200, 2), "test": (200, 3)}
"""The image count and the seed of each split."""
CLASSES = (
    Category("rectangle", 1),
    Category("ellipse", 2),
    Category("triangle", 3),
    Category("stripes", 4, thing=False),
    Category("speckles", 5, thing=False),
)
ELLIPSE_LABEL = 1
TRIANGLE_LABEL = 2


def find_splits(panoptic: bool) -> dict[str, Callable[[], Dataset]]:
    """Return a factory for each split.

    Args:
        panoptic: Whether to include segment maps and stuff classes.
    """
    return {split: partial(generate_dataset, *SPLITS[split], panoptic=panoptic) for split in SPLITS}


def generate_dataset(image_count: int, seed: int, *, panoptic: bool = False) -> Dataset:
    """Return a dataset whose images have 1 to 8 shapes, with sides of 12 to 64 px.

    Args:
        image_count: The number of images.
        seed: The random seed.
        panoptic: Whether to include segment maps, and the background textures as stuff objects.
    """
    rng = np.random.default_rng(seed)
    shape_boxes, shape_mask = _sample_boxes(rng, image_count)
    shape_labels = rng.integers(0, 3, (image_count, MAX_SHAPES))
    boundary_rows = rng.integers(32, IMAGE_SIDE - 32, image_count)
    top_textures = rng.integers(0, 2, image_count)
    stuff_boxes = np.tile([0, 0, IMAGE_SIDE, IMAGE_SIDE], (image_count, 2, 1))
    stuff_boxes[:, 0, 3] = boundary_rows
    stuff_boxes[:, 1, 1] = boundary_rows
    boxes = np.concatenate([stuff_boxes, shape_boxes], axis=1)
    labels = np.column_stack([3 + top_textures, 4 - top_textures, shape_labels])
    valid_mask = np.column_stack([np.ones((image_count, 2), bool), shape_mask])

    image_infos = []
    for index in range(image_count):
        image_boxes = boxes[index, valid_mask[index]]
        image_labels = labels[index, valid_mask[index]]
        image_infos.append(
            ImageInfo(
                id=index,
                name=f"{index}.png",
                size=(IMAGE_SIDE, IMAGE_SIDE),
                source=partial(_render_image, image_boxes, image_labels, (seed, index)),
                segments=partial(_render_segments, image_boxes, image_labels) if panoptic else None,
                checksum=hash((seed, image_count)) % 2**32,
            )
        )

    valid_mask[:, :2] = panoptic
    columns = ObjectColumns(
        image_indices=valid_mask.nonzero()[0],
        boxes=boxes[valid_mask],
        labels=labels[valid_mask],
        crowd=np.zeros(valid_mask.sum(), bool),
    )
    classes = CLASSES if panoptic else CLASSES[:3]
    return build_dataset("generated", classes, image_infos, columns, str)


def _sample_boxes(rng: np.random.Generator, image_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return boxes and their valid mask, by rejection sampling, one slot at a time.

    Some boxes may overlap earlier ones, by at most a quarter of the smaller box's area.
    """
    boxes = np.zeros((image_count, MAX_SHAPES, 4), np.float32)
    valid_mask = np.zeros((image_count, MAX_SHAPES), bool)
    shape_counts = rng.integers(1, MAX_SHAPES + 1, image_count)
    for slot in range(MAX_SHAPES):
        max_overlap = np.where(rng.random(image_count) < 0.75, 0.25, 0)
        for _attempt in range(MAX_PLACEMENT_ATTEMPTS):
            (pending,) = np.nonzero((slot < shape_counts) & ~valid_mask[:, slot])
            scales = np.exp(rng.uniform(np.log(13), np.log(60), (len(pending), 1)))
            sides = scales * np.exp(rng.uniform(-0.25, 0.25, (len(pending), 2)))
            sides = sides.round().clip(12, 64)
            corners = rng.integers(0, IMAGE_SIDE - sides.astype(int) + 1)
            candidates = np.hstack([corners, corners + sides])[:, None]
            existing = boxes[pending, :slot]
            top_left = np.maximum(candidates[..., :2], existing[..., :2])
            bottom_right = np.minimum(candidates[..., 2:], existing[..., 2:])
            intersections = (bottom_right - top_left).clip(0).prod(axis=2)
            existing_areas = (existing[..., 2:] - existing[..., :2]).prod(axis=2)
            min_areas = np.minimum(sides.prod(axis=1)[:, None], existing_areas)
            accepted = (intersections <= max_overlap[pending, None] * min_areas).all(axis=1)
            boxes[pending[accepted], slot] = candidates[accepted, 0]
            valid_mask[pending[accepted], slot] = True
    return boxes.astype(int), valid_mask


@cache
def _create_shape_mask(label: int, height: int, width: int) -> np.ndarray:
    y, x = (np.linspace(-1, 1, 2 * length + 1)[1::2] for length in (height, width))
    if label == ELLIPSE_LABEL:
        return y[:, None] ** 2 + x**2 <= 1
    if label == TRIANGLE_LABEL:
        return np.abs(x) <= (y[:, None] + 1) / 2 + 1 / width
    return np.ones((height, width), bool)


def _render_segments(boxes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    segments = np.empty((IMAGE_SIDE, IMAGE_SIDE), np.int16)
    for index, (box, label) in enumerate(zip(boxes.tolist(), labels.tolist(), strict=True)):
        x1, y1, x2, y2 = box
        segments[y1:y2, x1:x2][_create_shape_mask(label, y2 - y1, x2 - x1)] = index
    return segments


@cache
def _create_textures() -> np.ndarray:
    """Return stripes and speckles at twice the image size, so that each image can take a crop."""
    y, x = np.indices((2 * IMAGE_SIDE, 2 * IMAGE_SIDE))
    stripes = 20 + 20 * np.sin((x + y) * 0.7)
    noise = np.random.default_rng(0).integers(0, 40, (IMAGE_SIDE, IMAGE_SIDE))
    speckles = noise.repeat(2, axis=0).repeat(2, axis=1)
    return np.stack([stripes, speckles]).astype(np.uint8)[..., None].repeat(3, axis=3)


def _render_image(boxes: np.ndarray, labels: np.ndarray, seed: tuple[int, int]) -> np.ndarray:
    rng = np.random.default_rng(seed)
    palette = rng.integers(0, 256, (256, 1, 3), np.uint8)
    # The two backgrounds are dark, and each shape has one bright channel.
    palette[:2] = palette[:2] // 4 + 10
    palette[np.arange(2, 2 + MAX_SHAPES), 0, rng.integers(0, 3, MAX_SHAPES)] |= 192
    segments = _render_segments(boxes, labels).astype(np.uint8)
    image = cv2.applyColorMap(segments, palette)
    top, left = rng.integers(0, IMAGE_SIDE, 2)
    for index in 0, 1:
        texture = _create_textures()[labels[index] - 3]
        texture = texture[top : top + IMAGE_SIDE, left : left + IMAGE_SIDE]
        cv2.add(image, texture, dst=image, mask=(segments == index).view(np.uint8))
    return image
