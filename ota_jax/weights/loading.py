"""Load a model from a path or a Hugging Face repository."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from etils import epath

from ota_jax.data.formats.coco import decode_json, read_json_bytes
from ota_jax.data.identity import summarize_names
from ota_jax.errors import InputError, require
from ota_jax.inference.model import Model
from ota_jax.runtime.storage import parse_path
from ota_jax.weights import native
from ota_jax.weights.converters.backbones import PretrainedBackbone, convert_backbone
from ota_jax.weights.converters.d_fine import convert_d_fine
from ota_jax.weights.converters.detr import convert_detr
from ota_jax.weights.converters.rf_detr import convert_rf_detr
from ota_jax.weights.converters.yolox import convert_yolox, is_yolox
from ota_jax.weights.torch_files import read_checkpoint

CHECKPOINTS = "checkpoints"
FINAL_WEIGHTS = "weights.safetensors"
BEST_WEIGHTS = "best.safetensors"
HUB_WEIGHTS = "model.safetensors"
WEIGHTS_FILE_NAMES = (FINAL_WEIGHTS, HUB_WEIGHTS, "pytorch_model.bin", BEST_WEIGHTS)
"""The files to look for in a directory, by priority. An unfinished run has only `BEST_WEIGHTS`."""
VALIDATION_FRACTION = 0.2
CONVERTER_BY_MODEL_TYPE = {
    "detr": convert_detr,
    "rf_detr": convert_rf_detr,
    "d_fine": convert_d_fine,
}


def load(source: epath.PathLike) -> Model:
    """Load a model for inference.

    Args:
        source: A run directory, a native weights file, a YOLOX checkpoint, or a DETR, RF-DETR or
            D-FINE of transformers, as a Hugging Face repository id or a directory.
    """
    loaded = load_model_or_backbone(source)
    if not isinstance(loaded, Model):
        raise InputError(f"{source} is a backbone, not a detector. It can be passed to --backbone.")
    return loaded


def load_model_or_backbone(source: epath.PathLike) -> Model | PretrainedBackbone:
    """Load pretrained weights to start training from.

    Args:
        source: Any source that `load` accepts, an ImageNet ResNet or HGNetV2, or a DINOv2.
    """
    path = _resolve_weights_path(source)
    if path.suffix.lower() == ".safetensors":
        tensors, metadata = native.read_arrays(path)
    else:
        tensors = read_checkpoint(path)
        metadata = {}
    if non_finite := [name for name, tensor in tensors.items() if not np.isfinite(tensor).all()]:
        raise InputError(f"{path} has NaN or infinite weights in {summarize_names(non_finite)}.")
    if native.METADATA_KEY in metadata:
        return _add_held_out_images(native.deserialize_model(path, tensors, metadata), path.parent)
    if is_yolox(tensors):
        return convert_yolox(source, tensors)
    config = _read_config(path.parent / "config.json")
    if convert := CONVERTER_BY_MODEL_TYPE.get(str(config.get("model_type"))):
        processor = _read_config(path.parent / "processor_config.json").get("image_processor")
        processor = processor or _read_config(path.parent / "preprocessor_config.json")
        try:
            return convert(source, tensors, config, processor)
        except (TypeError, AttributeError) as error:
            raise InputError(
                f"{source}: a value in its configuration has the wrong type: {error}."
            ) from None
        except KeyError as error:
            raise InputError(f"{source}: its config.json or its weights have no {error}.") from None
    return convert_backbone(source, tensors)


def _read_config(path: epath.Path) -> dict[str, Any]:
    return decode_json(read_json_bytes(path), dict[str, Any], path) if path.exists() else {}


def _add_held_out_images(model: Model, directory: epath.Path) -> Model:
    """If the model does not record its training images, attach its run's held-out images."""
    if model.training_images is not None or model.validated_on is None:
        return model
    config = _read_config(directory / "config.json")
    settings = config.get("settings", {})
    if settings.get("validation") != model.validated_on:
        return model
    names = config["validation_images"]
    image_count = int(settings["train"].split()[0]) + len(names)
    is_held_out = len(names) == max(1, round(VALIDATION_FRACTION * image_count))
    return replace(model, held_out_images=tuple(names)) if is_held_out else model


def _resolve_weights_path(source: epath.PathLike) -> epath.Path:
    path = parse_path(source)
    if not path.exists():
        # If the first component exists locally, this is a mistyped path: do not send it to the Hub.
        is_repository_id = (
            re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(source))
            and not path.parent.exists()
            and path.suffix not in (".safetensors", ".pth")
        )
        require(is_repository_id, f"{path} does not exist.")
        path = _download_snapshot(str(source))
    if not path.is_dir():
        return path
    for name in WEIGHTS_FILE_NAMES:
        if (path / name).exists():
            return path / name
    require(
        not (path / CHECKPOINTS).exists(),
        f"{source} has no weights file: a run writes the first at its first validation. Repeat its "
        "train command to resume it, or score a checkpoint with `ota-jax eval --step N`.",
    )
    raise InputError(
        f"{source} has no weights file. Expected one of {', '.join(WEIGHTS_FILE_NAMES)}."
    )


def _download_snapshot(repository_id: str) -> epath.Path:
    from huggingface_hub import errors, snapshot_download

    try:
        directory = epath.Path(
            snapshot_download(repository_id, allow_patterns=["*config.json", HUB_WEIGHTS])
        )
        if not (directory / HUB_WEIGHTS).exists():
            snapshot_download(repository_id, allow_patterns=list(WEIGHTS_FILE_NAMES))
    except (errors.HTTPError, errors.XetDownloadError, OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{repository_id} is not a local path, and its download from Hugging Face failed: {cause}"
        ) from None
    return directory
