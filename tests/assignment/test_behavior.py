"""Method-specific edge cases, and the configurable components of assigners."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ota_jax as oj
from ota_jax.assignment.methods.max_iou import sample_labels
from tests.scenes import BOXES, make_random_boxes, make_scene


def stack_trees(trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def add_batch_axis(tree):
    return jax.tree.map(lambda leaf: leaf[None], tree)


def test_gt_without_candidates_falls_back_in_ota_and_is_unmatched_in_fcos():
    centered = make_scene([[14.5, 14.5, 17.5, 17.5], BOXES[2]])
    result = oj.OTA()(*centered)
    (point,) = centered.anchors.points[result.gt_index == 0]
    assert np.abs(point - 16).max() == 0  # The stride-32 anchor is at the box center.

    between_anchors = make_scene([[22.5, 14.5, 25.5, 17.5], BOXES[2]])
    result = oj.OTA()(*between_anchors)
    (point,) = between_anchors.anchors.points[result.gt_index == 0]
    assert np.hypot(*(point - np.array([24, 16]))) == pytest.approx(32**0.5)
    assert oj.FCOS()(*between_anchors).unmatched.tolist()[:2] == [True, False]


@pytest.mark.parametrize("assigner", [oj.SimOTA(), oj.SimOTA.paper(), oj.OTA()])
def test_gt_outside_grid_is_unmatched(assigner):
    result = assigner(*make_scene([[900, 900, 950, 950]]))
    assert (result.gt_index == -1).all()
    assert result.unmatched[0]


def test_prior_is_hard_mask_unless_penalty_is_finite():
    inputs = make_scene([[17, 17, 23, 23], BOXES[2]])
    prior = oj.CenterWindow(radius=2.5, margin=0.0)
    for assigner_class in (oj.SimOTA, oj.OTA):
        assert assigner_class(prior=prior, k=oj.FixedK(3))(*inputs).positives[0] == 1
    soft_prior_assigner = oj.SimOTA(prior=prior.replace(penalty=10.0), k=oj.FixedK(3))
    assert soft_prior_assigner(*inputs).positives[0] == 3


def test_tie_between_identical_gts_goes_to_lower_index():
    inputs = make_scene([BOXES[0], BOXES[0]])
    targets = inputs.targets._replace(labels=jnp.zeros_like(inputs.targets.labels))
    result = oj.SimOTA(k=oj.FixedK(1))(inputs.predictions, targets, inputs.anchors)
    assert result.positives.tolist()[:2] == [1, 0]
    assert result.unmatched[1]
    assert result.ambiguous.sum() == 1


def test_supply_above_anchor_count_is_scaled_and_flagged():
    inputs = make_scene([[0, 0, 32, 32], [1, 1, 31, 31], [2, 0, 32, 30]], size=(32, 32))
    result = oj.OTA(k=oj.FixedK(10))(*inputs)
    assert len(inputs.anchors) == 21
    assert result.k.sum() <= 21
    assert result.positives[:3].all()
    assert oj.Status(int(result.status)) == oj.Status.TOO_FEW_ANCHORS


def test_hungarian_flags_more_gts_than_queries():
    inputs = make_scene(make_random_boxes(0, 7))
    queries = jax.tree.map(lambda values: values[::45], inputs.predictions)
    result = oj.Hungarian()(queries, inputs.targets)
    assert result.positives.sum() == 5
    assert result.unmatched.sum() == 2
    assert result.status == oj.Status.TOO_FEW_ANCHORS


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_promoted_to_float32(dtype):
    inputs = make_scene([[10, 10, 310, 310]], size=(320, 320))
    predictions = jax.tree.map(lambda values: values.astype(dtype), inputs.predictions)
    actual = oj.SimOTA()(predictions, inputs.targets, inputs.anchors)
    expected = oj.SimOTA()(jax.tree.map(jnp.float32, predictions), inputs.targets, inputs.anchors)
    np.testing.assert_array_equal(actual.gt_index, expected.gt_index)
    assert 0.5 < actual.matched_iou.max() <= 1


def test_out_of_range_label_is_flagged():
    inputs = make_scene()
    targets = inputs.targets._replace(labels=inputs.targets.labels.at[0].set(9))
    result = oj.OTA()(inputs.predictions, targets, inputs.anchors)
    assert result.status == oj.Status.NON_FINITE_COST
    assert result.unmatched.tolist()[:2] == [True, False]


@pytest.mark.parametrize(
    "assigner",
    [
        oj.OTA(cost=oj.IoUCost(weight=jnp.array(2.0))),
        oj.Hungarian.dense("host"),
        oj.Hungarian.dense(),
    ],
)
def test_vmap_matches_per_image_calls(assigner):
    scenes = [
        make_scene(make_random_boxes(gt_count, gt_count), slots=20) for gt_count in (0, 3, 15)
    ]

    def assign_image(predictions, targets):
        return assigner(predictions, targets, scenes[0].anchors)

    batch = stack_trees([(inputs.predictions, inputs.targets) for inputs in scenes])
    actual = jax.jit(jax.vmap(assign_image))(*batch).gt_index
    np.testing.assert_array_equal(actual, [assigner(*inputs).gt_index for inputs in scenes])


@pytest.mark.parametrize("r", [1, 3, 7])
def test_nearest_anchors_match_brute_force_per_level(r):
    @jax.jit
    def get_candidate_mask(inputs):
        return oj.candidates.as_dense(oj.NearestAnchors(r=r)(inputs))

    inputs = oj.make_scene(*make_scene(make_random_boxes(r, 8)))
    candidate_mask = np.asarray(get_candidate_mask(inputs))
    centers = oj.boxes.centers(inputs.targets.boxes)
    distance = np.linalg.norm(inputs.anchors.points - centers[:, None], axis=2)
    for level in inputs.anchors.levels:
        level_slice = np.s_[:, level.start : level.stop]
        rank = distance[level_slice].argsort(axis=1).argsort(axis=1)
        np.testing.assert_array_equal(candidate_mask[level_slice], rank < r**2)


@pytest.mark.parametrize("assigner", [oj.SimOTA(), oj.SimOTA.paper()])
def test_chunking_does_not_change_labels(assigner, monkeypatch):
    inputs = make_scene(make_random_boxes(0, 60), slots=70)
    expected = jax.jit(lambda: assigner.assign(inputs))()
    monkeypatch.setattr("ota_jax.assignment.pairs.CHUNKING_THRESHOLD", 1)
    actual = jax.jit(lambda: assigner.assign(inputs))()
    np.testing.assert_array_equal(actual.gt_index, expected.gt_index)


def test_costs_match_reference_formulas():
    inputs = oj.make_scene(*make_scene(slots=3))
    pairs = oj.Pairs.all(inputs)
    boxes = np.asarray(inputs.predictions.boxes)
    logits = np.asarray(inputs.predictions.class_logits)
    gt_boxes = np.asarray(inputs.targets.boxes)
    labels = np.asarray(inputs.targets.labels)
    p = 1 / (1 + np.exp(-logits[:, labels].T))
    iou = oj.boxes.iou(gt_boxes[:, None], boxes)
    pixel_error = np.abs(oj.boxes.to_cxcywh(boxes) - oj.boxes.to_cxcywh(gt_boxes)[:, None])
    error = pixel_error / np.array([160, 64, 160, 64])
    expected_by_cost = {
        oj.FocalCost(): -0.25 * (1 - p) ** 2 * np.log(p) + 0.75 * p**2 * np.log(1 - p),
        oj.ProbabilityCost(): -p,
        oj.CrossEntropyCost(softmax=True): -jax.nn.log_softmax(logits)[:, labels].T,
        oj.IoUCost(weight=2.0) + oj.L1Cost(): error.sum(2) - 2 * iou,
        oj.SmoothL1Cost(beta=0.2): np.where(error < 0.2, error**2 / 0.4, error - 0.1).sum(2),
    }
    for cost, expected in expected_by_cost.items():
        np.testing.assert_allclose(cost(pairs), expected, atol=1e-5, err_msg=repr(cost))


def test_center_cell_selects_level_by_area_and_reports_collisions():
    inputs = make_scene([[12, 12, 44, 44], [80, 0, 140, 62], [13, 13, 45, 45]])
    result = oj.CenterCell()(*inputs)
    positive_index = np.flatnonzero(result.foreground)
    assert inputs.anchors.points[positive_index].tolist() == [[28, 28], [104, 24]]
    assert result.unmatched.sum() == 1
    assert not result.unmatched[1]


def test_sample_labels_keeps_requested_counts():
    assignment = oj.MaxIoU(low=0.2, high=0.2)(*make_scene())
    sampled = sample_labels(assignment, jax.random.key(0), 32, 0.25).gt_index
    assert (sampled >= 0).sum() == 8
    assert (sampled == -1).sum() == 24
    assert ((sampled == assignment.gt_index) | (sampled == -2)).all()


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (
            lambda inputs: oj.OTA()(inputs.predictions, inputs.targets, oj.Anchors.grid((64, 64))),
            "210 predictions but 84 anchors",
        ),
        (lambda inputs: oj.OTA()(*add_batch_axis((inputs.predictions, inputs.targets))), "vmap"),
        (lambda inputs: oj.FCOS()(inputs.predictions, inputs.targets), "Anchors.grid"),
        (lambda _: oj.Targets.pad(BOXES, [0, 1, 2], slots=2, image_size=(9, 9)), "do not fit"),
        (lambda _: oj.Sinkhorn(epsilon=0), "above 0"),
        (lambda _: oj.Hungarian(solver="hots"), "Did you mean 'host'"),
    ],
)
def test_invalid_usage_raises_actionable_error(invalid_call, message):
    with pytest.raises(oj.InputError, match=message):
        invalid_call(make_scene())


@pytest.mark.parametrize("slots", [3, 8], ids=["per ground truth", "per class"])
def test_mapped_logits_are_those_of_each_ground_truth_class(slots):
    scene = make_scene(slots=slots, classes=4)
    scene = scene._replace(targets=scene.targets._replace(labels=np.resize([2, 0, 4], slots)))
    actual = oj.Pairs.all(scene).map_logits(jnp.tanh)
    expected = np.tanh(scene.predictions.class_logits).T[[2, 0]]
    np.testing.assert_allclose(actual[:2], expected, atol=1e-6)
    assert np.isnan(actual[2]).all()
