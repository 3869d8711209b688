import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ota_jax as oj
from ota_jax.geometry.box_coding import decode_deltas, encode_deltas
from ota_jax.geometry.roi_align import roi_align
from tests.scenes import make_random_boxes

BOX = st.lists(st.integers(0, 12), min_size=4, max_size=4).map(np.float32)


@hypothesis.given(BOX, BOX)
@hypothesis.example(np.zeros(4, np.float32), np.zeros(4, np.float32))
def test_iou_counts_pixels_and_has_finite_gradients(a, b):
    y, x = np.indices((12, 12))
    first, second = ((x >= x1) & (x < x2) & (y >= y1) & (y < y2) for x1, y1, x2, y2 in (a, b))
    assert float(oj.boxes.iou(a, b)) == pytest.approx(
        (first & second).sum() / max((first | second).sum(), 1)
    )
    assert np.isfinite(jax.grad(oj.boxes.giou, (0, 1))(a, b)).all()


def test_half_precision_does_not_overflow():
    box = jnp.array([0, 0, 300, 300], jnp.float16)
    assert oj.boxes.iou(box, box) == 1


def test_decode_deltas_inverts_encode_deltas():
    boxes, reference = make_random_boxes(0, 9), make_random_boxes(1, 9)
    np.testing.assert_allclose(
        decode_deltas(encode_deltas(boxes, reference), reference), boxes, atol=1e-3
    )


@hypothesis.given(st.integers(0, 10**6), st.sampled_from([0.05, 0.5, 1.0]))
def test_nms_equals_the_greedy_loop(seed, threshold):
    rng, boxes = np.random.default_rng(seed), make_random_boxes(seed, 700).astype(np.float32)
    scores, labels = rng.permutation(700).astype(np.float32) - 50, rng.integers(0, 2, 700)
    overlap = np.asarray(oj.boxes.iou(boxes[:, None], boxes)) * (labels[:, None] == labels)
    kept = []
    for i in np.argsort(-scores):
        if scores[i] > 0 and not (overlap[i, kept] > threshold).any():
            kept.append(i)
    detections = oj.non_maximum_suppression(boxes, scores, labels, threshold=threshold, limit=300)
    np.testing.assert_array_equal(detections.scores, np.pad(scores[kept], (0, 300))[:300])


@pytest.mark.external
@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align_matches_torchvision(aligned):
    torch, ops = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
    rng, strides = np.random.default_rng(0), (4, 8, 16, 32)
    feature_maps = [rng.normal(size=(640 // s, 768 // s, 3)).astype(np.float32) for s in strides]
    regions = np.vstack([make_random_boxes(0, 60, (900, 900)) - 60, [5, 5, 5.2, 5.1]]).astype(
        np.float32
    )
    tensors = [torch.tensor(feature_map).permute(2, 0, 1)[None] for feature_map in feature_maps]
    torch_regions = [torch.tensor(regions)]
    expected = ops.roi_align(tensors[1], torch_regions, 7, 1 / 8, 2, aligned).permute(0, 2, 3, 1)
    np.testing.assert_allclose(
        roi_align(feature_maps[1:2], regions, (8,), aligned=aligned), expected, atol=1e-4
    )
    pool = ops.MultiScaleRoIAlign(list("abcd"), 7, 2)
    expected = pool(dict(zip("abcd", tensors, strict=True)), torch_regions, [(640, 768)]).permute(
        0, 2, 3, 1
    )
    np.testing.assert_allclose(roi_align(feature_maps, regions, strides), expected, atol=2e-4)
