"""The PyTorch reference implementations, adapted to `ota_jax` batches."""

import itertools
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

import ota_jax as oj
from ota_jax.assignment.structures import Batch
from ota_jax.backbones.base import make_padding_mask, normalize_images
from ota_jax.detectors.yolox.detector import YOLOX

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DETR_CHECKPOINT = "facebook/detr-resnet-50"

# Match XLA on a GPU: autotune convolutions, and run float32 matmuls on tensor cores.
torch.backends.cudnn.benchmark = True
torch.backends.cuda.matmul.fp32_precision = "tf32"


def to_tensor(values: ArrayLike) -> torch.Tensor:
    """Copy `values` to `DEVICE`."""
    return torch.tensor(np.asarray(values), device=DEVICE)


def to_label_rows(targets: oj.Targets) -> torch.Tensor:
    """Return YOLOX's `[batch, slots, 5]` labels."""
    rows = np.concatenate([targets.labels[..., None], oj.boxes.to_cxcywh(targets.boxes)], axis=2)
    return to_tensor(rows).float()


def use_mixed_precision() -> torch.autocast:
    """Return a context with bfloat16 on a GPU and float32 on a CPU, as `ota_jax` uses."""
    return torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda")


def to_detr_inputs(batch: Batch) -> dict[str, Any]:
    """Return `batch` as the keyword arguments of transformers' DETR."""
    targets = batch.targets
    image_sizes = targets.image_size
    images = normalize_images(batch.images.astype(np.float32), image_sizes)
    normalized_boxes = np.asarray(
        oj.boxes.to_cxcywh(targets.boxes / oj.boxes.extent(image_sizes)[:, None])
    )
    return {
        "pixel_values": to_tensor(images).permute(0, 3, 1, 2),
        "pixel_mask": to_tensor(make_padding_mask(image_sizes, batch.images.shape[1:3])).long(),
        "labels": [
            {"class_labels": to_tensor(labels[valid]).long(), "boxes": to_tensor(boxes[valid])}
            for labels, boxes, valid in zip(
                targets.labels, normalized_boxes, targets.valid, strict=True
            )
        ],
    }


def detr(pretrained: bool = True, **config: Any) -> Any:
    """Return transformers' DETR-R50, with auxiliary losses. `config` overrides `DetrConfig` fields."""
    from transformers import DetrConfig, DetrForObjectDetection

    if pretrained:
        model: Any = DetrForObjectDetection.from_pretrained(
            DETR_CHECKPOINT, auxiliary_loss=True, ignore_mismatched_sizes=True, **config
        )
    else:
        model = DetrForObjectDetection(DetrConfig(auxiliary_loss=True, **config))
    for name, weight in model.named_parameters():
        if "backbone" in name:
            weight.requires_grad_(any(f"layer{stage}" in name for stage in (2, 3, 4)))
    return model.to(DEVICE)


def build_detr_step(model: torch.nn.Module) -> Callable[[dict[str, Any], float], Any]:
    """Return a training step of `model`, which takes the inputs and a learning rate."""
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    groups = [
        {"params": [weight for name, weight in trainable.items() if "backbone" not in name]},
        {"params": [weight for name, weight in trainable.items() if "backbone" in name]},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=1e-4, fused=True)

    def train_step(inputs: dict[str, Any], learning_rate: float = 1e-4) -> torch.Tensor:
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.param_groups[1]["lr"] = learning_rate / 10
        optimizer.zero_grad()
        with use_mixed_precision():
            loss = model.train()(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss

    return train_step


def build_yolox(detector: YOLOX) -> torch.nn.Module:
    """Return the original YOLOX network with the depth, width and classes of `detector`."""
    from yolox.models import YoloPafpn, YoloxHead, YoloxModule

    head = YoloxHead(detector.classes, detector.width)
    head.initialize_biases(1e-2)
    return YoloxModule(YoloPafpn(detector.depth, detector.width), head).to(DEVICE)


def build_yolox_step(model: Any, use_compile: bool = False) -> Callable[[Any, Any], None]:
    """Return a training step with an EMA update, which takes images and padded label rows."""
    from yolox.utils import ModelEMA

    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, nesterov=True, weight_decay=5e-4)
    ema = ModelEMA(model, 0.9998)
    forward = model.train()
    if use_compile:  # The loss has different shapes for each image, and would be recompiled.
        model.head.get_losses = torch.compiler.disable(model.head.get_losses)
        forward = torch.compile(model)

    def train_step(images: torch.Tensor, labels: torch.Tensor) -> None:
        optimizer.zero_grad()
        with use_mixed_precision():
            loss = forward(images.to(DEVICE), labels.to(DEVICE))["total_loss"]
        loss.backward()
        optimizer.step()
        ema.update(model)

    return train_step


def stream_yolox_batches(
    dataset: oj.Dataset, recipe: oj.Recipe, worker_count: int
) -> Generator[Any]:
    """Yield images and label rows from YOLOX's loader, which reads `dataset` as it does COCO."""
    import cv2
    from yolox.data import MosaicDetection, TrainTransform

    side = recipe.detector.resize.short
    augmentation = recipe.augmentation

    class DatasetAdapter:
        input_dim = side, side

        def __len__(self) -> int:
            return len(dataset)

        def load_anno(self, index: int) -> np.ndarray:
            record = dataset.records[index]
            return np.column_stack(
                [record.boxes * side / max(record.image_info.size), record.labels]
            )

        def pull_item(self, index: int) -> Any:
            image_info = dataset.records[index].image_info
            size = [int(length * side / max(image_info.size)) for length in image_info.size[::-1]]
            image = cv2.resize(cv2.imread(str(image_info.source)), size)
            return image, self.load_anno(index), image_info.size, np.array([index])

    mosaic_dataset = MosaicDetection(
        DatasetAdapter(),
        (side, side),
        preproc=TrainTransform(max_labels=120),
        mosaic_scale=augmentation.zoom,
        mosaic_prob=augmentation.mosaic,
        mixup_prob=augmentation.mixup,
    )
    sampler = ((True, i % len(dataset)) for i in itertools.count())
    for images, labels, *_ in torch.utils.data.DataLoader(
        mosaic_dataset,
        recipe.batch_size,
        sampler=sampler,
        num_workers=worker_count,
        multiprocessing_context="fork",
    ):
        yield images, labels
