"""The properties of a detection head that assigners adapt to."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class HeadSpec:
    """The properties of a detector's head. The defaults are those of FCOS and RetinaNet."""

    uses_softmax: bool = False
    """Whether class logits feed a softmax with no-object last, instead of per-class sigmoids."""
    has_grid: bool = True
    """Whether predictions lie on an anchor grid, instead of being queries or regions."""
    has_nms: bool = True
    """Whether NMS removes duplicates, so that a ground truth may have several positives."""
    has_objectness: bool = False
    """Whether class logits are trained only at positives, so a class cost must use objectness."""
    is_proposal_network: bool = False
    """Whether the head is Faster R-CNN's RPN."""
