"""Keep a model's training images out of its evaluation."""

import numpy as np

from ota_jax.data.dataset import Dataset
from ota_jax.data.image_record import find_recorded_images
from ota_jax.data.lookup import get_listed_mask
from ota_jax.inference.model import Model


def select_images(model: Model, dataset: Dataset, include_trained: bool) -> tuple[Dataset, str]:
    """Return the images to score, and a message if the model may have trained on any of `dataset`.

    Training images are left out, unless `include_trained` is set or no others exist.
    """
    source = dataset.parent or dataset
    is_original_split = dataset.compute_fingerprint() == model.validated_on
    if model.training_images is not None:
        is_trained = find_recorded_images(model.training_images, source, not is_original_split)
    else:
        is_trained = _infer_training_images(model, source)
    if is_trained is None:
        is_unverified = model.validated_on and not is_original_split
        message = "This model has no record of the images that it trained on. Some may be scored."
        return dataset, message if is_unverified else ""
    trained = {id(record.image_info) for record in source.select(is_trained).records}
    count = sum(id(record.image_info) in trained for record in dataset.records)
    if not count:
        return dataset, ""
    is_training_part = dataset.parent and 2 * len(dataset) > len(source) and count == len(dataset)
    if include_trained or is_trained.all() or is_training_part:
        return dataset, (
            f"This model trained on {count:,} of these {len(dataset):,} images. "
            "All are scored, so its scores are too high."
        )
    # If the model's run divided the data in another way, its own held-out images are the fair ones.
    return source.with_classes(dataset.classes).select(~is_trained), (
        f"This model trained on {is_trained.sum():,} of these {len(source):,} images. "
        "The others are scored."
    )


def _infer_training_images(model: Model, dataset: Dataset) -> np.ndarray | None:
    if model.validated_on is None:
        return None
    # Format 1 has no record. Its runs held out a fifth by this permutation.
    is_held_out = np.zeros(len(dataset), bool)
    order = np.random.default_rng(0).permutation(len(dataset))
    is_held_out[order[: max(1, round(0.2 * len(dataset)))]] = True
    if dataset.select(is_held_out).compute_fingerprint() == model.validated_on:
        return ~is_held_out
    is_held_out = get_listed_mask(dataset, model.held_out_images)
    is_same_data = len(model.held_out_images) < 2 * is_held_out.sum() <= len(dataset)
    return ~is_held_out if is_same_data else None
