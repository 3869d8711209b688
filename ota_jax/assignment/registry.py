"""The registry of assigners, keyed by the names that `--assigner` accepts."""

# Stored settings name the classes of these modules.
from ota_jax.assignment import box_costs, class_costs, geometry_costs  # noqa: F401
from ota_jax.assignment.base import Assigner
from ota_jax.assignment.head import HeadSpec
from ota_jax.assignment.methods.atss import ATSS
from ota_jax.assignment.methods.auto_assign import AutoAssign
from ota_jax.assignment.methods.center_cell import CenterCell
from ota_jax.assignment.methods.dynamic_soft_label import DynamicSoftLabel
from ota_jax.assignment.methods.fcos import FCOS
from ota_jax.assignment.methods.hungarian import Hungarian
from ota_jax.assignment.methods.max_iou import MaxIoU
from ota_jax.assignment.methods.ota import OTA, SinkhornMatcher, SoftOTA
from ota_jax.assignment.methods.paa import PAA
from ota_jax.assignment.methods.rfla import RFLA
from ota_jax.assignment.methods.simota import SimOTA
from ota_jax.assignment.methods.task_aligned import TaskAligned
from ota_jax.assignment.methods.yolov7 import YOLOv7
from ota_jax.assignment.methods.yolov8 import YOLOv8
from ota_jax.errors import lookup_choice
from ota_jax.solvers.transport.exact import ExactTransport
from ota_jax.solvers.transport.fused import FusedGromovWasserstein
from ota_jax.solvers.transport.sinkhorn import Sinkhorn

ASSIGNERS: dict[str, Assigner] = {
    "ota": OTA(),
    "simota": SimOTA(),
    "simota-paper": SimOTA.paper(),
    "hungarian": Hungarian.dense(),
    "center-cell": CenterCell(),
    "max-iou": MaxIoU(),
    "fcos": FCOS(),
    "atss": ATSS(),
    "paa": PAA(),
    "task-aligned": TaskAligned(),
    "yolov8": YOLOv8(),
    "auto-assign": AutoAssign(),
    "yolov7": YOLOv7(),
    "dynamic-soft-label": DynamicSoftLabel(),
    "rfla": RFLA(),
    "soft-ota": SoftOTA(),
    "exact-ota": OTA(solver=ExactTransport()),
    "unbalanced": SoftOTA(solver=Sinkhorn(object_penalty=10.0)),
    "fused-gw": OTA(solver=FusedGromovWasserstein()),
    "sinkhorn": SinkhornMatcher.dense(),
}
"""The registered assigners, configured for heads with per-class sigmoids."""
BUILT_IN_ASSIGNERS = frozenset(ASSIGNERS)


def create_assigner(name: str, head: HeadSpec) -> Assigner:
    """Look up an assigner by name, and adapt it to a head.

    Args:
        name: A key of `ASSIGNERS`.
        head: The head to adapt a built-in assigner to. User-registered ones are not adapted.
    """
    assigner = lookup_choice("assigner", name, ASSIGNERS)
    return assigner.adapt_to(head) if name in BUILT_IN_ASSIGNERS else assigner
