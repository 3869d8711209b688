"""Detect a multi-host job, and connect its processes."""

import os
import re
import urllib.request
from pathlib import Path

import jax
from jax.experimental import multihost_utils

from ota_jax.errors import require

HEARTBEAT_TIMEOUT_SECONDS = 60
"""A host that is silent for this long counts as lost, which ends the job."""
METADATA_TIMEOUT_SECONDS = 10


def initialize_distributed(
    coordinator: str | None = None,
    process_count: int | None = None,
    process_index: int | None = None,
) -> None:
    """Start `jax.distributed` if the job has several processes. Call it before other use of JAX.

    Args:
        coordinator: `HOST:PORT` of process 0. Omit all arguments on Cloud TPU and Slurm.
        process_count: The number of processes in the job.
        process_index: The index of this process, from 0.
    """
    if (coordinator, process_count, process_index) != (None, None, None):
        require(
            re.fullmatch(r".+:\d+", coordinator or "")
            and process_index in range(process_count or 0),
            "Give --coordinator HOST:PORT, --hosts N and --host I together, with 0 <= I < N.",
        )
        jax.distributed.initialize(
            coordinator,
            process_count,
            process_index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=_get_bind_address(coordinator or ""),
            heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
        )
    elif is_multi_host_job():
        jax.distributed.initialize(heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS)
    else:
        return
    # Backend start-up and the first collective have short timeouts, so they must run while the
    # hosts are still synchronized, and not after each has opened its data.
    multihost_utils.sync_global_devices("connected")


def _get_bind_address(coordinator: str) -> str | None:
    """Return None for JAX's default: `JAX_COORDINATOR_BIND_ADDRESS`, or else all interfaces."""
    is_loopback = coordinator.startswith(("localhost:", "127.", "[::1]:"))
    return coordinator if is_loopback and "JAX_COORDINATOR_BIND_ADDRESS" not in os.environ else None


def is_multi_host_job() -> bool:
    """Return whether Slurm or Cloud TPU started this process as one of several."""
    environment = os.environ
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return True
    if int(environment.get("MEGASCALE_NUM_SLICES", 1)) > 1:
        return True
    if environment.get("TPU_PROCESS_BOUNDS", environment.get("TPU_HOST_BOUNDS")) == "1,1,1":
        return False
    if path := environment.get("TPU_PROCESS_ADDRESSES_PATH"):
        return "," in Path(path).read_text()
    if hosts := environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES"):
        return "," in hosts
    # JAX sets TPU_ML_PLATFORM on a machine with TPU chips. There, as for JAX and libtpu, only the
    # machine's metadata server knows the other hosts.
    if "TPU_ML_PLATFORM" not in environment or "TPU_SKIP_MDS_QUERY" in environment:
        return False
    if "," in _read_tpu_metadata("worker-network-endpoints"):
        return True
    slice_count = re.search(r"MEGASCALE_NUM_SLICES: '?(\d+)", _read_tpu_metadata("tpu-env"))
    return slice_count is not None and int(slice_count[1]) > 1


def _read_tpu_metadata(key: str) -> str:
    """Return an instance attribute, or "" on a machine that has none, such as a hosted notebook."""
    server = os.environ.get("GCE_METADATA_IP", "metadata.google.internal")
    request = urllib.request.Request(
        f"http://{server}/computeMetadata/v1/instance/attributes/{key}",
        headers={"Metadata-Flavor": "Google"},
    )
    try:
        with urllib.request.urlopen(request, timeout=METADATA_TIMEOUT_SECONDS) as response:
            return response.read().decode()
    except OSError:
        return ""
