"""A PyTorch port of OTA, and torchvision's FCOS trained with it.

The authors' code requires a framework that no longer installs. This port follows the same steps,
one image at a time. It is faster because it omits the `[objects, anchors, classes]` tensor.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torchvision
from torch import Tensor
from torch.nn import functional
from torchvision import ops

import ota_jax as oj
from experiments.benchmarks.peers import DEVICE, to_tensor, use_mixed_precision
from ota_jax.assignment.structures import Batch
from ota_jax.backbones.base import normalize_images

EPSILON = 0.1
SINKHORN_ITERATIONS = 50


class GroundTruth(NamedTuple):
    """The unpadded ground truth of one image."""

    boxes: Tensor
    labels: Tensor


def remove_padding(targets: oj.Targets) -> list[GroundTruth]:
    """Return the ground truth of each image in batched `targets`."""
    images = zip(
        to_tensor(targets.boxes), to_tensor(targets.labels), to_tensor(targets.valid), strict=True
    )
    return [GroundTruth(boxes[valid], labels[valid].long()) for boxes, labels, valid in images]


@torch.no_grad()
def assign_labels(
    points: Tensor, strides: Tensor, boxes: Tensor, logits: Tensor, ground_truth: GroundTruth
) -> tuple[Tensor, Tensor]:
    """Return each anchor's ground-truth index, or -1 for background, and the matched IoU.

    Args:
        points: The anchor points, `[anchors, 2]`.
        strides: The stride of each anchor.
        boxes: The predicted boxes, `[anchors, 4]`.
        logits: The class logits, `[anchors, classes]`.
        ground_truth: The objects of the image.
    """
    top_left = ground_truth.boxes[:, None, :2]
    bottom_right = ground_truth.boxes[:, None, 2:]
    boundary_distance = torch.cat([points - top_left, bottom_right - points], dim=2).amin(dim=2)
    center_distance = (points - (top_left + bottom_right) / 2).abs().amax(dim=2)
    is_candidate = (boundary_distance > 0.01) & (center_distance < 2.5 * strides)
    iou = ops.box_iou(ground_truth.boxes, boxes)

    negative_loss = ops.sigmoid_focal_loss(logits, torch.zeros_like(logits))
    gt_logits = logits[:, ground_truth.labels].T
    background_cost = negative_loss.sum(dim=1)
    cost = (
        background_cost
        + ops.sigmoid_focal_loss(gt_logits, torch.ones_like(gt_logits))
        - negative_loss[:, ground_truth.labels].T
    )
    cost += -1.5 * iou.clamp(min=2**-23).log() + 1e6 * ~is_candidate
    cost = torch.cat([cost, background_cost[None]])
    k = (iou * is_candidate).topk(20).values.sum(dim=1).floor().clamp(min=1)
    supply = torch.cat([k, len(points) - k.sum(dim=0, keepdim=True)])[:, None]

    u = torch.ones_like(supply)
    v = torch.ones_like(background_cost)
    for _ in range(SINKHORN_ITERATIONS):
        v = v - EPSILON * ((u - cost + v) / EPSILON).logsumexp(dim=0)
        u = u + EPSILON * (supply.log() - ((u - cost + v) / EPSILON).logsumexp(1, keepdim=True))
    plan = ((u - cost + v) / EPSILON).exp()
    best_row = (plan / plan.amax(dim=1, keepdim=True)).argmax(dim=0)
    matched_iou = functional.pad(iou, (0, 0, 0, 1)).gather(0, best_row[None])[0]
    return best_row.where(best_row < len(ground_truth.boxes), -1), matched_iou


def _build_network(class_count: int) -> torch.nn.ModuleDict:
    from torchvision.models.detection import backbone_utils, fcos
    from torchvision.ops.feature_pyramid_network import LastLevelP6P7

    resnet = torchvision.models.resnet50(norm_layer=ops.FrozenBatchNorm2d)
    resnet.conv1.requires_grad_(False)
    resnet.layer1.requires_grad_(False)
    return_layers = {f"layer{stage}": str(stage) for stage in (2, 3, 4)}
    backbone = backbone_utils.BackboneWithFPN(
        resnet, return_layers, [512, 1024, 2048], 256, LastLevelP6P7(256, 256)
    )
    head = fcos.FCOSHead(256, 1, class_count)
    return torch.nn.ModuleDict({"backbone": backbone, "head": head}).to(DEVICE)


def build_fcos_step(batch: Batch, anchors: oj.Anchors, class_count: int) -> Callable[[], None]:
    """Return a training step of OTA-FCOS R50 on the fixed `batch`."""
    network = _build_network(class_count)
    ground_truths = remove_padding(batch.targets)
    optimizer = torch.optim.SGD(network.parameters(), 1e-5, 0.9, weight_decay=1e-4)
    images = to_tensor(normalize_images(batch.images.astype(float), batch.targets.image_size))
    points = to_tensor(anchors.points)
    strides = to_tensor(anchors.strides)

    def compute_image_loss(
        distances: Tensor, logits: Tensor, iou_logits: Tensor, ground_truth: GroundTruth
    ) -> tuple[Tensor, int]:
        offsets = torch.cat([-distances[:, :2], distances[:, 2:]], 1)
        boxes = offsets * strides[:, None] + points.repeat(1, 2)
        gt_index, iou = assign_labels(points, strides, boxes, logits, ground_truth)
        (positives,) = (gt_index >= 0).nonzero(as_tuple=True)
        gt_boxes = ground_truth.boxes[gt_index[positives]]
        gt_labels = ground_truth.labels[gt_index[positives]]
        class_targets = torch.zeros_like(logits)
        class_targets[positives, gt_labels] = 1
        loss = ops.sigmoid_focal_loss(logits, class_targets, reduction="sum")
        loss += 2 * ops.generalized_box_iou_loss(boxes[positives], gt_boxes, reduction="sum")
        loss += 0.5 * functional.binary_cross_entropy_with_logits(
            iou_logits[positives, 0], iou[positives], reduction="sum"
        )
        return loss, len(positives)

    def train_step() -> None:
        optimizer.zero_grad()
        with use_mixed_precision():
            feature_maps = network["backbone"](images.permute(0, 3, 1, 2))
            outputs = network["head"](list(feature_maps.values()))
        image_losses = map(
            compute_image_loss,
            outputs["bbox_regression"].float(),
            outputs["cls_logits"].float(),
            outputs["bbox_ctrness"].float(),
            ground_truths,
        )
        losses, positive_counts = zip(*image_losses, strict=True)
        (sum(losses) / max(sum(positive_counts), 1)).backward()
        optimizer.step()

    return train_step
