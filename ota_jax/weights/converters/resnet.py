"""Convert the ImageNet ResNets of timm, torchvision and transformers."""

from ota_jax.detectors.base import Weights
from ota_jax.weights.converters.base import RenameRule, convert_state_dict
from ota_jax.weights.torch_files import StateDict

RESNET_RENAME_RULES: list[RenameRule] = [
    (r"embedder\.embedder\.convolution", "conv1"),
    (r"embedder\.embedder\.normalization", "bn1"),
    (r"encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"layer\.(\d)\.convolution", lambda match: f"conv{int(match[1]) + 1}"),
    (r"layer\.(\d)\.normalization", lambda match: f"bn{int(match[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
]
"""Maps transformers' ResNet names to torchvision's."""


def convert_resnet(state_dict: StateDict) -> Weights:
    """Return a ResNet's weights under the names of a detector's backbone.

    Args:
        state_dict: The tensors, with the names of timm, torchvision or transformers.
    """
    return convert_state_dict(state_dict, [(r"^(resnet\.)?", "backbone."), *RESNET_RENAME_RULES])
