"""Losses and detections of RetinaNet and Faster R-CNN against torchvision's.

Stubs replace the networks, so both libraries get the same head outputs, anchors and targets.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ota_jax as oj
from ota_jax.assignment.structures import Batch
from ota_jax.detectors.faster_rcnn.detector import FasterRCNN
from ota_jax.detectors.pyramid.network import HeadOutput
from ota_jax.detectors.retinanet.detector import RetinaNet
from tests.scenes import make_random_boxes

pytestmark = pytest.mark.external
torch = pytest.importorskip("torch")
detection = pytest.importorskip("torchvision.models.detection")

PADDED_SIZE = 256, 320
SIZES_WITH_PADDING = [PADDED_SIZE, (200, 260), (256, 180)]
SIZES_WITHOUT_PADDING = [PADDED_SIZE] * 3
OBJECT_COUNTS = 7, 3, 0
BATCH_SIZE = len(OBJECT_COUNTS)
IMAGES = np.zeros((BATCH_SIZE, *PADDED_SIZE, 3), np.float32)
CLASS_COUNT = 5
CHANNEL_COUNT = 4
DETECTION_LIMIT = 100
PROPOSAL_COUNT = 60
# Above every candidate count, so that the random samplers of both libraries keep all candidates.
SAMPLE_SIZE = 50_000

RETINANET = RetinaNet(classes=CLASS_COUNT, clip_before_nms=True)
FASTER_RCNN = FasterRCNN(
    classes=CLASS_COUNT,
    proposals=PROPOSAL_COUNT,
    sampled_anchors=SAMPLE_SIZE,
    sampled_regions=SAMPLE_SIZE,
    clip_before_nms=True,
)


def to_tensor(array):
    return torch.from_numpy(np.array(array))


def sample_normal(rng, mean, deviation, *shape):
    return rng.normal(mean, deviation, shape).astype(np.float32)


def create_targets(image_sizes, first_label):
    """Return a batch, and the same objects for torchvision with labels from `first_label`."""
    padded_targets = []
    torch_targets = []
    for seed, (count, size) in enumerate(zip(OBJECT_COUNTS, image_sizes, strict=True)):
        boxes = make_random_boxes(seed, count, size).astype(np.float32)
        labels = np.random.default_rng(seed).integers(0, CLASS_COUNT, count)
        padded_targets.append(oj.Targets.pad(boxes, labels, slots=8, image_size=size))
        torch_targets.append({"boxes": to_tensor(boxes), "labels": to_tensor(labels + first_label)})
    targets = jax.tree.map(lambda *leaves: np.stack(leaves), *padded_targets)
    return Batch(IMAGES, targets), torch_targets


def get_level_sizes(anchors):
    return [level.stop - level.start for level in anchors.levels]


def create_backbone_stub():
    backbone = torch.nn.Identity()
    backbone.out_channels = CHANNEL_COUNT
    return backbone


def assert_detections_equal(actual, expected, first_label):
    for index, image in enumerate(expected):
        count = len(image["scores"])
        assert count > 10
        assert (actual.scores[index] > 0).sum() == count
        np.testing.assert_allclose(actual.scores[index, :count], image["scores"], atol=1e-4)
        np.testing.assert_array_equal(actual.labels[index, :count] + first_label, image["labels"])
        np.testing.assert_allclose(actual.boxes[index, :count], image["boxes"], atol=1e-2)


class RetinaNetPair:
    """Random head outputs, and both libraries' RetinaNet on them."""

    def __init__(self, logit_mean=-3.0):
        rng = np.random.default_rng(0)
        self.anchors = RETINANET.anchors(PADDED_SIZE)
        shape = BATCH_SIZE, len(self.anchors)
        self.deltas = sample_normal(rng, 0, 0.3, *shape, 4)
        # Shuffled normal quantiles are far enough apart that rounding cannot reorder the scores.
        probabilities = np.linspace(0, 1, len(self.anchors) * CLASS_COUNT + 2)[1:-1]
        quantiles = logit_mean + torch.special.ndtri(to_tensor(probabilities)).numpy()
        logits = rng.permuted(np.tile(quantiles, (BATCH_SIZE, 1)), axis=1)
        self.logits = logits.reshape(*shape, CLASS_COUNT).astype(np.float32)
        self.reference = detection.RetinaNet(create_backbone_stub(), CLASS_COUNT)

    def get_torch_outputs(self):
        return {"cls_logits": to_tensor(self.logits), "bbox_regression": to_tensor(self.deltas)}

    def run_network(self, images, sizes):
        return [HeadOutput(jnp.asarray(self.deltas), jnp.asarray(self.logits), None)]

    def assert_losses_equal(self):
        batch, targets = create_targets(SIZES_WITH_PADDING, first_label=0)
        terms = jax.jit(
            lambda batch: RETINANET.losses(self.run_network, batch, oj.MaxIoU(), False).terms
        )(batch)
        # torchvision normalizes by each image's positive count and not by the batch's, so the
        # comparison is per image.
        for index, target in enumerate(targets):
            outputs = {name: value[[index]] for name, value in self.get_torch_outputs().items()}
            expected = self.reference.compute_loss(
                [target], outputs, [to_tensor(self.anchors.boxes)]
            )
            for name, torch_name in ("class", "classification"), ("box", "bbox_regression"):
                actual = terms[name].numerator[index] / max(terms[name].normalizer[index], 1)
                assert float(actual) == pytest.approx(expected[torch_name].item(), rel=1e-4), name


def test_retinanet_losses():
    RetinaNetPair().assert_losses_equal()


@pytest.mark.xfail(
    raises=AssertionError,
    strict=True,
    reason="The box loss re-encodes decoded boxes, so it clamps size deltas at log(1000 / 16).",
)
def test_retinanet_losses_with_size_deltas_above_the_decoding_clamp():
    pair = RetinaNetPair()
    pair.deltas[..., 2] += 6
    pair.assert_losses_equal()


@pytest.mark.parametrize(
    ("logit_mean", "limit"),
    [
        pytest.param(-6.0, 300, id="score-threshold"),
        pytest.param(-3.0, DETECTION_LIMIT, id="detection-limit"),
        pytest.param(-3.0, 4000, id="candidates-per-level"),
    ],
)
def test_retinanet_detections(logit_mean, limit):
    pair = RetinaNetPair(logit_mean)
    level_sizes = get_level_sizes(pair.anchors)
    pair.reference.detections_per_img = limit
    expected = pair.reference.postprocess_detections(
        {name: value.split(level_sizes, 1) for name, value in pair.get_torch_outputs().items()},
        [to_tensor(pair.anchors.boxes).split(level_sizes)] * BATCH_SIZE,
        SIZES_WITH_PADDING,
    )
    actual = jax.jit(lambda sizes: RETINANET.detect(pair.run_network, IMAGES, sizes, limit))(
        np.float32(SIZES_WITH_PADDING)
    )
    assert_detections_equal(jax.device_get(actual), expected, first_label=0)


class FasterRCNNPair:
    """Random RPN outputs, feature maps and a linear box head, and both libraries' stages on them."""

    def __init__(self):
        rng = np.random.default_rng(1)
        self.anchors = FASTER_RCNN.anchors(PADDED_SIZE)
        self.deltas = sample_normal(rng, 0, 0.2, BATCH_SIZE, len(self.anchors), 4)
        self.logits = sample_normal(rng, -2, 1, BATCH_SIZE, len(self.anchors), 1)
        self.features = [
            sample_normal(rng, 0, 1, BATCH_SIZE, level.rows, level.columns, CHANNEL_COUNT)
            for level in self.anchors.levels
        ]
        pooled_shape = FASTER_RCNN.pooled_size, FASTER_RCNN.pooled_size, CHANNEL_COUNT
        # As in torchvision, index 0 of the class axis is the background.
        self.class_kernel = sample_normal(rng, 0, 0.2, *pooled_shape, CLASS_COUNT + 1)
        self.box_kernel = sample_normal(rng, 0, 0.1, *pooled_shape, CLASS_COUNT + 1, 4)
        self.network = SimpleNamespace(
            extract_levels=lambda images, sizes: list(map(jnp.asarray, self.features)),
            head=lambda levels: HeadOutput(*map(jnp.asarray, (self.deltas, self.logits)), None),
            region_head=self.run_box_head,
            make_rng=lambda name: jax.random.key(0),
        )
        self.reference = detection.FasterRCNN(
            create_backbone_stub(),
            box_head=torch.nn.Identity(),
            box_predictor=self.run_torch_box_head,
            rpn_pre_nms_top_n_train=2 * PROPOSAL_COUNT,
            rpn_post_nms_top_n_train=2 * PROPOSAL_COUNT,
            rpn_pre_nms_top_n_test=PROPOSAL_COUNT,
            rpn_post_nms_top_n_test=PROPOSAL_COUNT,
            rpn_batch_size_per_image=SAMPLE_SIZE,
            box_batch_size_per_image=SAMPLE_SIZE,
        )

    def run_box_head(self, pooled):
        logits = jnp.tensordot(pooled, np.roll(self.class_kernel, -1, axis=-1), 3)
        return logits, jnp.tensordot(pooled, self.box_kernel[..., 1:, :], 3)

    def run_torch_box_head(self, pooled):
        pooled = pooled.permute(0, 2, 3, 1)
        logits = torch.tensordot(pooled, to_tensor(self.class_kernel), 3)
        return logits, torch.tensordot(pooled, to_tensor(self.box_kernel), 3).flatten(1)

    def get_torch_anchors(self):
        return [to_tensor(self.anchors.boxes)] * BATCH_SIZE

    def compute_torch_rpn_losses(self, targets):
        rpn = self.reference.rpn
        labels, matched_boxes = rpn.assign_targets_to_anchors(self.get_torch_anchors(), targets)
        target_deltas = rpn.box_coder.encode(matched_boxes, self.get_torch_anchors())
        deltas = to_tensor(self.deltas).reshape(-1, 4)
        return rpn.compute_loss(to_tensor(self.logits), deltas, labels, target_deltas)

    def run_torch_stages(self, image_sizes, targets=None):
        """Return the second stage's detections and losses. It trains if `targets` is given."""
        self.reference.train(targets is not None)
        rpn = self.reference.rpn
        deltas = to_tensor(self.deltas).reshape(-1, 4)
        boxes = rpn.box_coder.decode(deltas, self.get_torch_anchors()).reshape(BATCH_SIZE, -1, 4)
        proposals, _ = rpn.filter_proposals(
            boxes, to_tensor(self.logits), image_sizes, get_level_sizes(self.anchors)
        )
        features = {str(i): to_tensor(x).permute(0, 3, 1, 2) for i, x in enumerate(self.features)}
        return self.reference.roi_heads(features, proposals, image_sizes, targets)

    def assert_detections_equal(self, image_sizes):
        expected, _ = self.run_torch_stages(image_sizes)
        actual = jax.jit(
            lambda sizes: FASTER_RCNN.detect(self.network, IMAGES, sizes, DETECTION_LIMIT)
        )(np.float32(image_sizes))
        assert_detections_equal(jax.device_get(actual), expected, first_label=1)


def test_faster_rcnn_losses():
    pair = FasterRCNNPair()
    batch, targets = create_targets(SIZES_WITHOUT_PADDING, first_label=1)
    objectness_loss, proposal_box_loss = pair.compute_torch_rpn_losses(targets)
    _, roi_losses = pair.run_torch_stages(SIZES_WITHOUT_PADDING, targets)
    expected = {
        "proposal_class": objectness_loss.item(),
        "proposal_box": proposal_box_loss.item(),
        "class": roi_losses["loss_classifier"].item(),
        "box": roi_losses["loss_box_reg"].item(),
    }
    terms = jax.jit(
        lambda batch: FASTER_RCNN.losses(pair.network, batch, oj.MaxIoU.rpn(), False).terms
    )(batch)
    assert min(expected.values()) > 0
    actual = {name: float(term.value) for name, term in terms.items()}
    assert actual == pytest.approx(expected, rel=1e-4)


def test_faster_rcnn_detections():
    FasterRCNNPair().assert_detections_equal(SIZES_WITHOUT_PADDING)


def test_faster_rcnn_detections_with_low_objectness_in_the_padding():
    pair = FasterRCNNPair()
    is_padding = np.asarray(pair.anchors.points) >= np.array(SIZES_WITH_PADDING)[:, None, ::-1]
    pair.logits[is_padding.any(axis=-1)] -= 20
    pair.assert_detections_equal(SIZES_WITH_PADDING)


@pytest.mark.xfail(
    raises=AssertionError,
    strict=True,
    reason="The RPN drops empty boxes before each level's top-k, and torchvision after it.",
)
def test_faster_rcnn_detections_with_high_objectness_in_the_padding():
    FasterRCNNPair().assert_detections_equal(SIZES_WITH_PADDING)
