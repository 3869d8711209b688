import jax
import numpy as np
import pytest

from ota_jax.geometry.segments import merge_masks
from tests import golden


def merge_case(case, **settings):
    probability = np.asarray(jax.nn.softmax(case["class_logits"]))[:, :-1]
    labels, valid_mask = probability.argmax(axis=1), np.ones(case["image_size"], bool)
    keep, is_stuff = probability.max(axis=1) > 0.85, ~case["is_thing"].astype(bool)[labels]
    return np.asarray(
        merge_masks(case["mask_logits"], keep, labels, is_stuff, valid_mask, **settings)
    ), labels


@pytest.mark.parametrize("name", golden.list_case_names("detr_panoptic"))
def test_merging_matches_official_code(name):
    case = golden.load_case("detr_panoptic", name)
    segments, labels = merge_case(case, join_stuff=False)
    queries, segment_map = np.unique(segments, return_inverse=True)
    np.testing.assert_array_equal(segment_map, case["segment_map"])
    np.testing.assert_array_equal(labels[queries], case["segment_labels"])


def test_stuff_is_joined_by_default():
    case = golden.load_case("detr_panoptic", "repeated_stuff")
    segments, labels = merge_case(case)
    assert (labels[segments] != case["segment_labels"][case["segment_map"]]).sum() == 358
    stuff_labels = [label for label in labels[np.unique(segments)] if not case["is_thing"][label]]
    assert len(stuff_labels) == len(set(stuff_labels))


def test_no_confident_query_leaves_every_pixel_void():
    case = golden.load_case("detr_panoptic", "distinct_stuff")
    assert (merge_case(case | {"class_logits": 0 * case["class_logits"]})[0] == -1).all()
