"""Write a tiny, run of every detector family, whose latest checkpoint is at half of its steps.

    python tests/releases/create_runs.py ARCHIVE_WITHOUT_EXTENSION

Run it with a release's own code, and commit the archive. `expected.json` in each run holds what that
release computed: the detections of the stored weights, and the final loss.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import ota_jax as oj
from ota_jax.data.generated import generate_dataset

PYRAMID = {"detector.width": 8, "detector.nms_iou": 0.45, "detector.min_score": 0.001}
TOWERS = PYRAMID | {"detector.depth": 1, "detector.groups": 2}
TRANSFORMER = {
    "detector.transformer.width": 32,
    "detector.transformer.heads": 2,
    "detector.transformer.feed_forward": 16,
    "detector.transformer.decoder_layers": 1,
    "detector.transformer.encoder_layers": 0,
    "detector.queries": 9,
    "optimizer.kind": "sgd",
    "optimizer.backbone_rate_multiplier": 0.5,
}
RUNS = {
    "yolox-mini": (
        "ota",
        {
            "detector.width": 1 / 32,
            "detector.nms_iou": 0.5,
            "detector.min_score": 1e-7,
            "slots": 12,
            "augmentation.degrees": 3.0,
            "optimizer.rate": 1e-4,
            "optimizer.backbone_rate_multiplier": 0.5,
        },
    ),
    "fcos-mini": ("auto-assign", TOWERS | {"assigner.deviation": 2.0, "average": 0.9}),
    "retinanet-mini": (None, TOWERS | {"detector.auxiliary": True, "assigner.low": 0.3}),
    "faster-rcnn-mini": ("atss", PYRAMID | {"detector.head_width": 8, "detector.stage": "both"}),
    "co-detr-mini": (
        None,
        TRANSFORMER
        | {"detector.collaborators": ["auto-assign"], "assigner.cost.parts.1.weight": 3.0},
    ),
    "detr-panoptic-mini": (
        None,
        TRANSFORMER | {"detector.segment_score": 0.1, "detector.join_stuff": False},
    ),
}


def create_data(panoptic):
    return generate_dataset(8, 1, panoptic=panoptic), generate_dataset(2, 2, panoptic=panoptic)


def create_run(name, directory):
    assigner, overrides = RUNS[name]
    recipe = oj.recipe(name, assigner).set("steps", 4).set("batch_size", 2).set("seed", 3)
    recipe = recipe.set("detector.resize", recipe.detector.resize.with_shortest_edge(64))
    for setting, value in overrides.items():
        recipe = recipe.set(setting, value)
    data = create_data(recipe.detector.panoptic)
    # A frozen backbone with two values per layer keeps the archive small.
    detector = recipe.resolve_for_dataset(data[0]).detector
    weights = {
        key: np.sign(value) * np.abs(value).mean() for key, value in detector.init(0).items()
    }
    oj.save(oj.Model(detector, weights, data[0].classes), "init.safetensors")
    frozen = "backbone.backbone" if name == "yolox-mini" else "backbone"
    recipe = replace(recipe, init="init.safetensors", freeze=(frozen,))
    options = oj.Options(pictures=0, save_every=2, eval_every=2)
    result = oj.train(recipe, *data, directory, options)
    detections = oj.load(directory)(data[1][0].image, limit=5)
    expected = {key: getattr(detections, key).tolist() for key in ("boxes", "scores", "labels")}
    (directory / "expected.json").write_text(json.dumps(expected | {"loss": result["loss"]}))
    (directory / "result.json").unlink()
    for subdirectory in "checkpoints/4", "tensorboard":
        shutil.rmtree(directory / subdirectory)


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        for name in RUNS:
            create_run(name, Path("runs", name))
        shutil.make_archive(archive, "xztar", "runs")
