"""TensorBoard event files, written through the storage module.

tensorboardX's own writer runs in a thread, and blocks training forever if that thread dies on a
full disk. Only its encoders are used here.
"""

import socket
import struct
import time
from typing import Any

import numpy as np
from etils import epath
from tensorboardX import summary
from tensorboardX.proto import event_pb2, summary_pb2
from tensorboardX.record_writer import masked_crc32c

from ota_jax.runtime.storage import AppendOnlyFile

_events: Any = event_pb2
_summaries: Any = summary_pb2


class EventWriter:
    """Writes one event file in `directory`, which hides earlier events from `first_step` on."""

    def __init__(self, directory: epath.Path, first_step: int) -> None:
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self.file = AppendOnlyFile(directory / name, _encode_event(file_version="brain.Event:2"))
        restart = _events.SessionLog(status=_events.SessionLog.START)
        self.file.append(_encode_event(step=first_step, session_log=restart))

    def write_scalars(self, step: int, values: dict[str, float | None]) -> None:
        """Write the finite values."""
        scalars = [
            _summaries.Summary.Value(tag=name, simple_value=value)
            for name, value in values.items()
            if value is not None and np.isfinite(value)
        ]
        self.file.append(_encode_event(step=step, summary=_summaries.Summary(value=scalars)))

    def write_image(self, step: int, name: str, image: np.ndarray) -> None:
        """Write an RGB image of shape `[height, width, 3]`."""
        encoded_image = summary.image(name, image, dataformats="HWC")
        self.file.append(_encode_event(step=step, summary=encoded_image))


def _encode_event(**fields: Any) -> bytes:
    """Return an event as a TFRecord: its length and its payload, each followed by a checksum."""
    payload = _events.Event(wall_time=time.time(), **fields).SerializeToString()
    length = struct.pack("<Q", len(payload))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, payload))
