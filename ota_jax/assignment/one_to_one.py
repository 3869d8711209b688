"""One-to-one variants of assigners, for dual assignment (Wang et al., 2024, arXiv:2405.14458)."""

from dataclasses import dataclass
from typing import Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ota_jax.assignment.base import Assigner
from ota_jax.assignment.head import HeadSpec
from ota_jax.assignment.methods.task_aligned import TaskAligned
from ota_jax.assignment.structures import BACKGROUND, Assignment, Scene
from ota_jax.core.activations import select_class_logits
from ota_jax.core.dtypes import promote_to_float32
from ota_jax.core.status import Status
from ota_jax.errors import require
from ota_jax.geometry import boxes

MIN_IOU = 1e-9
"""The lower bound of the IoU in the alignment, so that the score still ranks disjoint boxes."""


@runtime_checkable
class AssignerWithOneToOne(Protocol):
    """An assigner that supplies its own variant for the one-to-one head of dual assignment."""

    def to_one_to_one(self) -> Assigner:
        """Return an assigner with the same matching metric, whose `one_to_one` is true."""
        ...


@dataclass(frozen=True, kw_only=True)
class OneToOne(Assigner):
    """Keeps, of each ground truth's positives, the one with the highest score^alpha · IoU^beta.

    The score is the class probability, times the objectness if the head predicts one. All other
    anchors are background, even those that `assigner` ignores: without NMS, each could be a duplicate.
    """

    assigner: Assigner
    """The assigner whose positives are the candidates. Its soft labels and its own loss are unused."""
    alpha: float = 3.0
    """The exponent of the score. It is above YOLOv10's 0.5, so that a small difference in IoU does
    not change the positive."""
    beta: float = 6.0
    """The exponent of the IoU."""

    def __post_init__(self) -> None:
        require(
            isinstance(self.assigner, Assigner),
            f"OneToOne.assigner must be an Assigner, got {self.assigner!r}.",
        )

    @property
    def uses_softmax(self) -> bool:
        return self.assigner.uses_softmax

    @property
    def one_to_one(self) -> bool:
        return True

    @property
    def requires_full_batch(self) -> bool:
        return self.assigner.requires_full_batch

    @property
    def needs_grid(self) -> bool:
        return self.assigner.needs_grid

    def adapt_to(self, head: HeadSpec) -> Self:
        return self.replace(assigner=self.assigner.adapt_to(head))

    def for_auxiliary_head(self) -> Assigner:
        return self.assigner.for_auxiliary_head()

    def assign(self, scene: Scene) -> Assignment:
        candidates = self.assigner.assign(scene)
        slot_count = len(scene.targets.valid)
        gt_index = jnp.maximum(candidates.gt_index, 0)

        def compute_gt_maxima(values: Array) -> Array:
            return jax.ops.segment_max(values, gt_index, slot_count)[gt_index]

        if getattr(self.assigner, "geometry", None) is None:
            # Not `matched_iou`, which a static assigner computes from the anchor boxes.
            predicted_boxes = promote_to_float32(scene.predictions.boxes)
            iou = boxes.iou(scene.targets.boxes[gt_index], predicted_boxes)
        else:
            iou = candidates.matched_iou
        log_score = self._compute_log_score(scene, scene.targets.labels[gt_index])
        alignment = self.alpha * log_score + self.beta * jnp.log(jnp.maximum(iou, MIN_IOU))
        # Without the barrier, XLA may compute `alignment` twice with different rounding.
        alignment = jax.lax.optimization_barrier(alignment)
        is_finite = jnp.isfinite(alignment)
        is_candidate = candidates.foreground & is_finite
        max_alignment = compute_gt_maxima(jnp.where(is_candidate, alignment, -jnp.inf))
        # Ties go to the lowest anchor index.
        priority = jnp.arange(len(gt_index), 0, -1) * (is_candidate & (alignment >= max_alignment))
        is_positive = (priority > 0) & (priority == compute_gt_maxima(priority))

        positive_counts = jax.ops.segment_sum(is_positive.astype(jnp.int32), gt_index, slot_count)
        quality = candidates.quality
        if quality is not None:
            max_quality = compute_gt_maxima(jnp.where(is_candidate, quality, 0))
            quality = jnp.where(is_positive, max_quality, 0)
        has_non_finite = (candidates.foreground & ~is_finite).any()
        return candidates._replace(
            gt_index=jnp.where(is_positive, gt_index, BACKGROUND),
            matched_iou=jnp.where(is_positive, iou, 0),
            k=jnp.minimum(candidates.k, 1),
            positives=positive_counts,
            unmatched=scene.targets.valid & (positive_counts == 0),
            status=candidates.status | Status.NON_FINITE_COST.when(has_non_finite),
            quality=quality,
            shares=None,
        )

    def _compute_log_score(
        self, scene: Scene, labels: Int[Array, " anchors"]
    ) -> Float[Array, " anchors"]:
        predictions = scene.predictions
        class_logits = promote_to_float32(predictions.class_logits)
        if self.uses_softmax:
            return select_class_logits(jax.nn.log_softmax(class_logits), labels)
        log_score = jax.nn.log_sigmoid(select_class_logits(class_logits, labels))
        if predictions.objectness_logits is None:
            return log_score
        return log_score + jax.nn.log_sigmoid(promote_to_float32(predictions.objectness_logits))


def create_one_to_one_assigner(assigner: Assigner) -> Assigner:
    """Return the assigner of the one-to-one head.

    Args:
        assigner: The assigner of the one-to-many head.
    """
    if isinstance(assigner, AssignerWithOneToOne):
        variant = assigner.to_one_to_one()
        require(
            isinstance(variant, Assigner) and variant.one_to_one,
            f"{type(assigner).__name__}.to_one_to_one must return an Assigner whose one_to_one is "
            f"true, got {type(variant).__name__}.",
        )
        return variant
    if isinstance(assigner, TaskAligned):
        return OneToOne(assigner=assigner, alpha=assigner.alpha, beta=assigner.beta)
    return OneToOne(assigner=assigner)
