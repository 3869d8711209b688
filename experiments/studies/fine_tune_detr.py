"""The same short fine-tuning of DETR-R50 in `ota_jax` and in transformers.

    python -m experiments.studies.fine_tune_detr ours --data BCCD --out runs/fine-tune
    python -m experiments.studies.fine_tune_detr transformers --data BCCD --out runs/fine-tune

Both use the same initial weights, batches and learning rates.
"""

import argparse
import statistics
import time
from typing import Any

import numpy as np

import ota_jax as oj
from ota_jax.data.loaders.base import collate
from ota_jax.evaluation.average_precision import BoxMetrics
from ota_jax.training.initialization import initialize_weights


def train_with_transformers(
    recipe: oj.Recipe, data: oj.Dataset, validation: oj.Dataset
) -> dict[str, Any]:
    """Train transformers' DETR on `data` as `recipe` specifies, and return validation metrics."""
    import torch

    from experiments.benchmarks import peers

    torch.manual_seed(recipe.seed)
    model = peers.detr(num_labels=len(data.classes))
    weights = initialize_weights(recipe, data.classes, print)
    classifier = model.class_labels_classifier
    classifier.weight.data = peers.to_tensor(
        weights["params.class_labels_classifier.kernel"].T.copy()
    )
    classifier.bias.data = peers.to_tensor(weights["params.class_labels_classifier.bias"])

    train_step = peers.build_detr_step(model)
    loader = recipe.create_loader(data)
    step_seconds = []
    for step in range(recipe.steps or 0):
        batch, _ = loader[step]
        inputs = peers.to_detr_inputs(batch)
        learning_rate = recipe.optimizer.rate * float(recipe.schedule(step, recipe.steps))
        start_time = time.perf_counter()
        train_step(inputs, learning_rate).item()
        step_seconds.append(time.perf_counter() - start_time)

    detections = []
    for index in range(len(validation)):
        example = validation[index]
        size = recipe.detector.resize.get_scaled_size(example.size)
        inputs = peers.to_detr_inputs(collate([example.resize(size)], size, 0))
        with torch.no_grad():
            output = model.eval()(inputs["pixel_values"])
        scores, labels = output.logits[0].softmax(-1)[:, :-1].cpu().max(-1)
        normalized_boxes = oj.boxes.from_cxcywh(output.pred_boxes[0].cpu().numpy()).clip(0, 1)
        boxes = np.asarray(normalized_boxes) * np.tile(example.size[::-1], 2)
        detections.append(oj.Detections(boxes, scores.numpy(), labels.numpy()))
    metrics = BoxMetrics(validation, detections).summary()
    return metrics | {"seconds_per_step": statistics.median(step_seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("implementation", choices=["ours", "transformers"])
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", required=True)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    start_time = time.perf_counter()
    oj.tune_process()
    data, validation = oj.open_training(arguments.data)
    recipe = oj.recipe("detr-r50").with_init("facebook/detr-resnet-50")
    recipe = recipe.set("detector.resize", recipe.detector.resize.with_shortest_edge(224))
    recipe = recipe.set("augmentation.scales", [1.0])
    recipe = recipe.set("steps", arguments.steps).set("batch_size", 4).resolve_for_dataset(data)
    if arguments.implementation == "ours":
        result = oj.train(
            recipe,
            data,
            validation,
            arguments.out,
            oj.Options(eval_every=arguments.steps, pictures=0),
        )
    else:
        result = train_with_transformers(recipe, data, validation)
    print({key: result[key] for key in ("AP", "AP50", "seconds_per_step")})
    print(f"{time.perf_counter() - start_time:.0f} s in total")


if __name__ == "__main__":
    main()
