"""Faster R-CNN on a feature pyramid (Ren et al., 2015; Lin et al., 2017)."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ota_jax.assignment.base import Assigner, AssignerWithLoss
from ota_jax.assignment.head import HeadSpec
from ota_jax.assignment.methods.max_iou import MaxIoU, sample_labels
from ota_jax.assignment.scene import make_scene
from ota_jax.assignment.structures import IGNORED, Assignment, Batch, Predictions, Scene, Targets
from ota_jax.core.dtypes import promote_to_float32
from ota_jax.core.loss_terms import add_prefix
from ota_jax.core.sharding import map_images
from ota_jax.detectors.base import Detector, LossOutput
from ota_jax.detectors.faster_rcnn.network import RoIHead, RPNHead
from ota_jax.detectors.pyramid.base import Pyramid, concatenate_detections, select_top_per_level
from ota_jax.detectors.pyramid.network import PyramidNetwork
from ota_jax.errors import require, require_positive
from ota_jax.geometry import boxes
from ota_jax.geometry.anchors import Anchors
from ota_jax.geometry.box_coding import decode_deltas
from ota_jax.geometry.detections import Detections
from ota_jax.geometry.nms import non_maximum_suppression
from ota_jax.geometry.roi_align import roi_align
from ota_jax.losses.deltas import BOX_CODER_WEIGHTS, compute_roi_loss, compute_rpn_loss

RPN_NMS_IOU = 0.7
RPN_POSITIVE_FRACTION = 0.5
ROI_POSITIVE_FRACTION = 0.25
MIN_PROPOSAL_AREA = 1e-3
MAX_ROI_STRIDE = 32


@dataclass(frozen=True, kw_only=True)
class FasterRCNN(Pyramid, Detector):
    """A region proposal network (RPN), and an RoI head that classifies and refines its proposals."""

    stage: Literal["first", "second", "both"] = "first"
    """The stage that uses the recipe's assigner: the RPN (`first`), the RoI head (`second`) or
    `both`. Any other stage uses Max-IoU."""
    strides: tuple[int, ...] = (4, 8, 16, 32, 64)
    """The stride of each FPN level. RoIAlign reads the levels up to stride 32."""
    anchor_ratios: tuple[float, ...] = (0.5, 1.0, 2.0)
    """The anchor aspect ratios. Each cell has one anchor per scale and ratio."""
    sampled_anchors: int = 256
    """The number of anchors per image that are sampled for the RPN loss."""
    proposals: int = 1000
    """The number of proposals per level before NMS, and per image after it. Training doubles it."""
    post_nms_training_proposals: int | None = None
    """The number of proposals that training keeps after NMS. By default, `2 * proposals`."""
    sampled_regions: int = 512
    """The number of RoIs per image that are sampled for the RoI head's loss."""
    pooled_size: int = 7
    """The output height and width of RoIAlign."""
    pooled_samples: int = 2
    """The sampling ratio of RoIAlign: the number of sample points per bin along each axis."""
    head_width: int = 1024
    """The size of the RoI head's two fully connected layers."""
    roi_smooth_l1_beta: float = 1 / 9
    """The error below which the RoI head's smooth L1 loss is quadratic."""
    min_score: float = 0.05
    """The score threshold that is applied before NMS."""
    nms_iou: float = 0.5
    """The IoU threshold of the final per-class NMS."""
    clip_before_nms: bool = False
    """Whether the RoI head's boxes are clipped to the image before NMS."""

    head_spec: ClassVar[HeadSpec] = HeadSpec(is_proposal_network=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "post_nms_training_proposals", "roi_smooth_l1_beta")

    def network(self) -> PyramidNetwork:
        return self.build_network(
            RPNHead(self.anchors_per_cell),
            use_extra_convs=False,
            roi_head=RoIHead(self.classes, self.head_width),
        )

    def validate_assigner(self, assigner: Assigner) -> None:
        super().validate_assigner(assigner)
        name = type(assigner).__name__
        require(
            not isinstance(assigner, AssignerWithLoss),
            f"{name} defines the loss of a dense head, and gives no labels for Faster R-CNN to sample.",
        )
        if self.stage == "first":
            return
        require(
            not assigner.needs_grid,
            f"{name} needs a grid of anchors, but the second stage has only a list of RoIs. "
            f"detector.stage must be 'first', got {self.stage!r}.",
        )
        require(
            not (assigner.one_to_one or assigner.has_soft_labels),
            f"The second stage needs a one-to-many assignment with hard labels, which {name} does "
            f"not give. detector.stage must be 'first', got {self.stage!r}.",
        )

    def initialize_layers(self, network: PyramidNetwork, images: Array, sizes: Array) -> None:
        levels, rpn_predictions, _ = self._run_rpn(network, images, sizes)
        self._run_roi_head(network, levels, rpn_predictions.boxes[:, :1])

    def predict(
        self, network: PyramidNetwork, images: Array, sizes: Array
    ) -> tuple[Predictions, Anchors]:
        _, rpn_predictions, anchors = self._run_rpn(network, images, sizes)
        class_logits = rpn_predictions.class_logits.repeat(self.classes, axis=-1)
        return rpn_predictions._replace(class_logits=class_logits), anchors

    def _run_rpn(
        self, network: PyramidNetwork, images: Array, sizes: Array
    ) -> tuple[list[Array], Predictions, Anchors]:
        """Return the FPN levels, the RPN's class-agnostic predictions, and the anchors."""
        levels = network.extract_levels(images, sizes)
        anchors = self.anchors(images.shape[1:3])
        output = network.head(levels)
        predictions = Predictions(decode_deltas(output.boxes, anchors.boxes), output.class_logits)
        return levels, predictions, anchors

    def _generate_proposals(
        self,
        anchors: Anchors,
        pre_nms_count: int,
        post_nms_count: int,
        rpn_predictions: Predictions,
        image_size: Array,
    ) -> Array:
        """Return one image's proposals in order of decreasing score, padded with empty boxes."""
        rpn_predictions = jax.lax.stop_gradient(rpn_predictions)
        clipped_boxes = jnp.clip(rpn_predictions.boxes, 0, boxes.extent(image_size))
        scores = jax.nn.sigmoid(promote_to_float32(rpn_predictions.class_logits))
        scores = scores * (boxes.area(clipped_boxes) > MIN_PROPOSAL_AREA)[:, None]
        levels = select_top_per_level(clipped_boxes, scores, anchors, pre_nms_count)
        # With the level index as label, per-class NMS runs within each level.
        candidates = concatenate_detections(
            [level._replace(labels=level.labels + index) for index, level in enumerate(levels)]
        )
        proposals = non_maximum_suppression(
            candidates.boxes,
            candidates.scores,
            candidates.labels,
            threshold=RPN_NMS_IOU,
            limit=post_nms_count,
        )
        return proposals.boxes

    def _run_roi_head(
        self, network: PyramidNetwork, levels: list[Array], rois: Array
    ) -> tuple[Array, Array]:
        """Return each RoI's class logits, and its refined box for each class."""
        assert network.region_head is not None
        strides = tuple(stride for stride in self.strides if stride <= MAX_ROI_STRIDE)
        pool_rois = partial(
            roi_align, strides=strides, size=self.pooled_size, samples=self.pooled_samples
        )
        logits, deltas = network.region_head(map_images(pool_rois, levels[: len(strides)], rois))
        return logits, decode_deltas(deltas / jnp.array(BOX_CODER_WEIGHTS), rois[:, :, None])

    def losses(
        self, network: PyramidNetwork, batch: Batch, assigner: Assigner, is_final_phase: ArrayLike
    ) -> LossOutput:
        levels, rpn_predictions, anchors = self._run_rpn(
            network, batch.images, batch.targets.image_size
        )
        keys = jax.random.split(network.make_rng("dropout"), len(batch.images))
        rpn_output, rois, roi_assignment = map_images(
            partial(self._compute_rpn_loss_and_rois, assigner, anchors),
            rpn_predictions,
            batch.targets,
            keys,
        )
        logits, class_boxes = self._run_roi_head(network, levels, rois)
        roi_output = map_images(
            partial(self._compute_roi_loss, assigner),
            logits,
            class_boxes,
            rois,
            batch.targets,
            roi_assignment,
        )
        terms = roi_output.terms | add_prefix(rpn_output.terms, "proposal")
        if self.stage == "first":
            return LossOutput(terms, rpn_output.assignment)
        return LossOutput(terms, roi_output.assignment)

    def _compute_rpn_loss_and_rois(
        self,
        assigner: Assigner,
        anchors: Anchors,
        predictions: Predictions,
        targets: Targets,
        key: Array,
    ) -> tuple[LossOutput, Array, Assignment | None]:
        """Return one image's RPN loss, its RoIs, and their assignment if IoU alone determines it."""
        rpn_assigner = MaxIoU.rpn() if self.stage == "second" else assigner
        class_agnostic_targets = targets._replace(labels=jnp.zeros_like(targets.labels))
        assignment = rpn_assigner(predictions, class_agnostic_targets, anchors)
        keys = jax.random.split(key)
        sampled = sample_labels(assignment, keys[0], self.sampled_anchors, RPN_POSITIVE_FRACTION)
        terms = compute_rpn_loss(Scene(predictions, class_agnostic_targets, anchors), sampled)
        output = LossOutput(terms, assignment)

        pre_nms_count = 2 * self.proposals
        post_nms_count = self.post_nms_training_proposals or pre_nms_count
        proposals = self._generate_proposals(
            anchors, pre_nms_count, post_nms_count, predictions, targets.image_size
        )
        roi_assigner = self.get_roi_assigner(assigner)
        if roi_assigner is None:
            return output, proposals[: self.sampled_regions], None
        rois, roi_assignment = self._sample_rois(roi_assigner, proposals, targets, keys[1])
        return output, rois, roi_assignment

    def _compute_roi_loss(
        self,
        assigner: Assigner,
        logits: Array,
        class_boxes: Array,
        rois: Array,
        targets: Targets,
        assignment: Assignment | None,
    ) -> LossOutput:
        """Return one image's RoI head loss. If `assignment` is None, `assigner` computes it."""

        def gather_boxes(labels: Array) -> Array:
            return jnp.take_along_axis(class_boxes, labels[:, None, None], axis=1)[:, 0]

        anchors = Anchors.from_boxes(rois)
        if assignment is None:
            predicted_labels = logits[:, :-1].argmax(axis=1)
            predictions = Predictions(gather_boxes(predicted_labels), _to_sigmoid_logits(logits))
            assignment = _ignore_empty_rois(assigner(predictions, targets, anchors), rois)
        gt_labels = targets.sanitize_padding().labels[assignment.gt_index.clip(0)]
        scene = make_scene(Predictions(gather_boxes(gt_labels), logits), targets, anchors)
        return LossOutput(compute_roi_loss(scene, assignment, self.roi_smooth_l1_beta), assignment)

    def get_roi_assigner(self, assigner: Assigner) -> MaxIoU | None:
        """Return the RoI head's Max-IoU assigner, or None if it uses a prediction-based `assigner`.

        Args:
            assigner: The recipe's assigner. The default, `MaxIoU.rpn()`, selects the paper's
                thresholds in each stage.
        """
        if self.stage == "first" or assigner == MaxIoU.rpn():
            return MaxIoU.second_stage()
        return assigner if isinstance(assigner, MaxIoU) else None

    def _sample_rois(
        self, assigner: MaxIoU, proposals: Array, targets: Targets, key: Array
    ) -> tuple[Array, Assignment]:
        """Append the ground-truth boxes to `proposals`, assign all by IoU, and sample the RoIs."""
        rois = jnp.concatenate([proposals, jnp.where(targets.valid[:, None], targets.boxes, 0)])
        unused_logits = jnp.zeros((len(rois), 1))
        assignment = _ignore_empty_rois(assigner(Predictions(rois, unused_logits), targets), rois)
        assignment = sample_labels(assignment, key, self.sampled_regions, ROI_POSITIVE_FRACTION)
        sample_count = min(self.sampled_regions, len(rois))
        _, roi_index = jax.lax.top_k(assignment.gt_index.astype(float), sample_count)
        return rois[roi_index], assignment._replace(gt_index=assignment.gt_index[roi_index])

    def detect(
        self, network: PyramidNetwork, images: Array, sizes: Array, limit: int
    ) -> Detections:
        def postprocess_image(logits: Array, class_boxes: Array, image_size: Array) -> Detections:
            if self.clip_before_nms:
                class_boxes = jnp.clip(class_boxes, 0, boxes.extent(image_size))
            scores = jax.nn.softmax(logits)[:, :-1]
            scores = jnp.where(
                (scores >= self.min_score) & (boxes.area(class_boxes) > 0), scores, 0
            )
            labels = jnp.tile(jnp.arange(self.classes), len(scores))
            return non_maximum_suppression(
                class_boxes.reshape(-1, 4),
                scores.ravel(),
                labels,
                threshold=self.nms_iou,
                limit=limit,
            )

        levels, rpn_predictions, anchors = self._run_rpn(network, images, sizes)
        generate_proposals = partial(
            self._generate_proposals, anchors, self.proposals, self.proposals
        )
        proposals = map_images(generate_proposals, rpn_predictions, sizes)
        logits, class_boxes = self._run_roi_head(network, levels, proposals)
        return map_images(postprocess_image, logits, class_boxes, sizes)


def _to_sigmoid_logits(logits: Array) -> Array:
    """Return logits whose sigmoids equal the softmax probabilities of the foreground classes."""
    return jax.scipy.special.logit(jax.nn.softmax(logits)[:, :-1].clip(1e-30, 1 - 1e-6))


def _ignore_empty_rois(assignment: Assignment, rois: Array) -> Assignment:
    return assignment._replace(
        gt_index=jnp.where(boxes.area(rois) > 0, assignment.gt_index, IGNORED)
    )
