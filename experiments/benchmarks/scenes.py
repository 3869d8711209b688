"""Seeded benchmark inputs: synthetic ground truth and predictions at several stages of training."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

import ota_jax as oj
from ota_jax.core.dtypes import promote_to_float32

CLASS_COUNT = 80
DECODER_LAYER_COUNT = 6
FILL_ALL_SLOTS = 10**9
"""A `mean_objects` so large that every slot holds an object."""


def compute_object_counts(image_count: int, mean_objects: float, slots: int) -> list[int]:
    """Return evenly spaced geometric quantiles, so that a small batch is representative too."""
    quantiles = scipy.stats.geom.ppf((np.arange(image_count) + 0.5) / image_count, 1 / mean_objects)
    return np.minimum(quantiles, slots).astype(int).tolist()


def sample_objects(
    rng: np.random.Generator, size: tuple[int, int], count: int, class_count: int = CLASS_COUNT
) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` boxes and labels. Sides are log-uniform from 12 px to 70% of `size`."""
    extent = np.array(size[::-1], float)
    sides = np.exp(rng.uniform(np.log(12), np.log(0.7 * extent), (count, 2)))
    top_left = rng.uniform(0, extent - sides)
    boxes = np.hstack([top_left, top_left + sides]).astype(np.float32)
    return boxes, rng.integers(0, class_count, count)


def stack_trees[T](trees: list[T]) -> T:
    """Stack pytrees along a new leading axis."""
    return jax.tree.map(lambda *leaves: jnp.asarray(np.stack(leaves)), *trees)


def make_dense_batch(
    anchors: oj.Anchors,
    size: tuple[int, int],
    image_count: int,
    mean_objects: float,
    slots: int,
    seed: int = 0,
    class_count: int = CLASS_COUNT,
) -> tuple[oj.Predictions, oj.Targets]:
    """Simulate a partly trained dense detector, whose anchors predict their nearest object.

    Args:
        anchors: The detector's anchors.
        size: The image (height, width).
        image_count: The batch size.
        mean_objects: The mean number of objects per image, before clipping to `slots`.
        slots: The padded number of objects.
        seed: The random seed.
        class_count: The number of classes.
    """
    from scipy.spatial import KDTree

    rng = np.random.default_rng(seed)
    points = np.asarray(anchors.points)
    predictions = []
    targets = []
    for count in compute_object_counts(image_count, mean_objects, slots):
        boxes, labels = sample_objects(rng, size, count, class_count)
        _, nearest_index = KDTree((boxes[:, :2] + boxes[:, 2:]) / 2).query(points)
        gt_boxes = boxes[nearest_index]
        noise = rng.normal(0, 0.15, gt_boxes.shape) * np.tile(gt_boxes[:, 2:] - gt_boxes[:, :2], 2)
        is_inside = ((points > gt_boxes[:, :2]) & (points < gt_boxes[:, 2:])).all(axis=1)
        logits = rng.standard_normal((len(points), class_count), np.float32) - 4.6
        logits[np.arange(len(points)), labels[nearest_index]] += 4 * is_inside
        objectness = (rng.normal(-3, 1, len(points)) + 3 * is_inside).astype(np.float32)
        predictions.append(
            oj.Predictions((gt_boxes + noise).astype(np.float32), logits, objectness)
        )
        targets.append(oj.Targets.pad(boxes, labels, slots=slots, image_size=size))
    return stack_trees(predictions), stack_trees(targets)


def make_dense_scene(
    size: tuple[int, int], object_count: int, seed: int = 0, class_count: int = CLASS_COUNT
) -> oj.Scene:
    """Return one unpadded image of `make_dense_batch`, on the default anchor grid."""
    anchors = oj.Anchors.grid(size)
    batch = make_dense_batch(anchors, size, 1, FILL_ALL_SLOTS, object_count, seed, class_count)
    predictions, targets = jax.tree.map(lambda leaf: leaf[0], batch)
    return oj.Scene(predictions, targets, anchors)


def make_matching_costs(
    problem_count: int,
    query_count: int,
    mean_objects: float,
    slots: int,
    trained: bool,
    seed: int = 0,
) -> tuple[jax.Array, jax.Array]:
    """Return DETR's `[problems, slots, queries]` matching costs and the mask of valid slots.

    Args:
        problem_count: The number of images times `DECODER_LAYER_COUNT`.
        query_count: The number of queries.
        mean_objects: The mean number of objects per image, before clipping to `slots`.
        slots: The padded number of objects.
        trained: Whether queries are near objects. Otherwise they are nearly identical.
        seed: The random seed.
    """
    rng = np.random.default_rng(seed)
    size = (800, 1344)
    anchors = None
    costs = []
    valid_masks = []
    for count in compute_object_counts(problem_count // DECODER_LAYER_COUNT, mean_objects, slots):
        boxes, labels = sample_objects(rng, size, count)
        targets = oj.Targets.pad(boxes, labels, slots=slots, image_size=size)
        for _ in range(DECODER_LAYER_COUNT):
            logits = rng.normal(0, 1 if trained else 0.05, (query_count, CLASS_COUNT + 1))
            if trained:
                gt_index = rng.permutation(query_count) % len(boxes)
                sides = np.tile(boxes[gt_index, 2:] - boxes[gt_index, :2], 2)
                predicted = boxes[gt_index] + rng.normal(0, 0.15, (query_count, 4)) * sides
                logits[np.arange(query_count), labels[gt_index]] += 4
            else:
                normalized_boxes = rng.normal([0.25, 0.25, 0.75, 0.75], 0.01, (query_count, 4))
                predicted = normalized_boxes * np.tile(size[::-1], 2)
            predictions = oj.Predictions(promote_to_float32(predicted), promote_to_float32(logits))
            if anchors is None:
                anchors = oj.Anchors.from_boxes(predictions.boxes)
            costs.append(oj.Hungarian().cost(oj.Pairs.all(oj.Scene(predictions, targets, anchors))))
            valid_masks.append(targets.valid)
    valid = jnp.stack(valid_masks)
    return jnp.where(valid[..., None], jnp.stack(costs), 0), valid
