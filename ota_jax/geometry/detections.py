"""The output of a detector."""

from typing import NamedTuple

from jax import Array
from jaxtyping import Float, Int


class Detections(NamedTuple):
    """The detections of one image, in descending order of score. Padding has a score of 0."""

    boxes: Float[Array, "detections 4"]
    """`xyxy` in pixels."""
    scores: Float[Array, " detections"]
    """Confidences from 0 to 1."""
    labels: Int[Array, " detections"]
    """Indices into the model's classes."""
    segments: Int[Array, "height width"] | None = None
    """From a panoptic model: the detection at each pixel, or -1."""
