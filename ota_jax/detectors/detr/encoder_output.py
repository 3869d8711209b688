"""The encoder output, which the decoder, the mask head and Co-DETR's heads read."""

from typing import NamedTuple

from jax import Array
from jaxtyping import Float

from ota_jax.layers.transformer import Tokens


class EncoderOutput(NamedTuple):
    """The features of a batch after the backbone and the encoder."""

    memory: Tokens
    """The encoder's output tokens."""
    projected: Float[Array, "batch h w width"]
    """The encoder's input: the backbone's last feature map after the 1x1 projection."""
    backbone_features: list[Array]
    """The backbone's other feature maps, in order of increasing stride."""

    @property
    def memory_map(self) -> Float[Array, "batch h w width"]:
        """The encoder's output as a feature map."""
        return self.memory.content.reshape(self.projected.shape)
