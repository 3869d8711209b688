"""The mesh and the global batch on mock devices, and the detection of multi-host jobs."""

import http.server
import itertools
import os
import random
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

import ota_jax as oj
from ota_jax.training import cluster, distributed
from tests.scenes import make_tiny_data, make_tiny_recipe


@dataclass(frozen=True)
class MockDevice:
    id: int
    process_index: int
    platform: str
    device_kind: str
    coords: tuple
    slice_index: int
    client: object = field(compare=False)
    core_on_chip: int = 0
    num_cores: int = 1


def create_devices(kind, chip_grid, host_grid, slice_count, client):
    """Number chips along the torus, so that the ids of a host's chips are not consecutive."""
    hosts = {}
    devices = []
    for slice_index, z, y, x in itertools.product(range(slice_count), *map(range, chip_grid[::-1])):
        host = slice_index, *np.floor_divide((x, y, z), host_grid).tolist()
        process_index = hosts.setdefault(host, len(hosts))
        platform = "tpu" if "TPU" in kind else "gpu"
        devices.append(
            MockDevice(len(devices), process_index, platform, kind, (x, y, z), slice_index, client)
        )
    random.Random(0).shuffle(devices)
    return devices


TOPOLOGIES = {
    "v4-16": ("TPU v4", (2, 2, 2), (2, 2, 1), 1),
    "v4-32": ("TPU v4", (2, 2, 4), (2, 2, 1), 1),
    "v5e-16": ("TPU v5 lite", (4, 4, 1), (2, 2, 1), 1),
    "v5e-256": ("TPU v5 lite", (16, 16, 1), (2, 2, 1), 1),
    "v6e-64": ("TPU v6 lite", (8, 8, 1), (2, 2, 1), 1),
    "two v5e-16 slices": ("TPU v5 lite", (4, 4, 1), (2, 2, 1), 2),
    "four GPU nodes": ("NVIDIA H100", (8, 1, 1), (8, 1, 1), 4),
    "four GPU nodes, a process per GPU": ("NVIDIA H100", (8, 1, 1), (1, 1, 1), 4),
}


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_each_host_loads_the_rows_of_its_own_devices(topology, monkeypatch):
    dataset = make_tiny_data()[0]
    client = SimpleNamespace()
    devices = create_devices(*TOPOLOGIES[topology], client)
    host_count = len({device.process_index for device in devices})
    recipe = make_tiny_recipe(batch_size=2 * len(devices)).resolve_for_dataset(dataset)
    monkeypatch.setattr(jax, "devices", lambda: devices)
    monkeypatch.setattr(jax, "process_count", lambda: host_count)
    mesh = distributed.create_mesh()
    rows_by_device = dict(
        zip(mesh.devices, np.arange(recipe.batch_size).reshape(-1, 2), strict=True)
    )
    assert rows_by_device.keys() == set(devices)
    for index in range(host_count):
        client.process_index = lambda index=index: index
        monkeypatch.setattr(jax, "process_index", client.process_index)
        local_devices = [device for device in mesh.devices if device.process_index == index]
        device_rows = np.concatenate([rows_by_device[device] for device in local_devices])
        np.testing.assert_array_equal(recipe.create_loader(dataset).local_indices, device_rows)
        # This is the conversion in `create_global_batch` that refuses a non-contiguous host.
        assert list(mesh._local_mesh(index).devices) == local_devices


@pytest.fixture
def environment(monkeypatch):
    variables = {}
    monkeypatch.setattr(os, "environ", variables)
    return variables


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, False),
        ({"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "1"}, False),
        ({"SLURM_STEP_NUM_TASKS": "4"}, True),
        ({"TPU_ML_PLATFORM": "JAX", "TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"TPU_ML_PLATFORM": "JAX", "TPU_SKIP_MDS_QUERY": "1"}, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, True),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_PROCESS_BOUNDS": "1,1,1"}, False),
        ({"TPU_PROCESS_ADDRESSES": "a:1,b:1"}, True),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, True),
    ],
)
def test_multi_host_job_is_detected_from_environment(environment, variables, expected):
    environment.update(variables)
    assert cluster.is_multi_host_job() == expected


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({}, False),
        ({"worker-network-endpoints": "w0:0:10.0.0.2", "tpu-env": "TYPE: 'V4'"}, False),
        ({"worker-network-endpoints": "w0:0:10.0.0.2,w1:1:10.0.0.3"}, True),
        ({"worker-network-endpoints": "w0", "tpu-env": "MEGASCALE_NUM_SLICES: '2'"}, True),
    ],
)
def test_tpu_pod_is_detected_from_mock_metadata(environment, monkeypatch, attributes, expected):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            value = attributes.get(self.path.rpartition("/")[2])
            self.send_response(200 if value else 404)
            self.end_headers()
            self.wfile.write((value or "").encode())

    monkeypatch.setattr("urllib.request._opener", None)  # A cached one may hold proxy settings.
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        environment.update(TPU_ML_PLATFORM="JAX", GCE_METADATA_IP=f"127.0.0.1:{server.server_port}")
        try:
            assert cluster.is_multi_host_job() == expected
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("coordinator", "variables", "expected"),
    [
        ("host0:8476", {}, None),
        ("127.0.0.1:8476", {}, "127.0.0.1:8476"),
        ("127.0.0.1:8476", {"JAX_COORDINATOR_BIND_ADDRESS": "127.0.0.2:8476"}, None),
    ],
)
def test_bind_address_and_backend_start(environment, monkeypatch, coordinator, variables, expected):
    calls = []
    environment.update(variables)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    monkeypatch.setattr(multihost_utils, "sync_global_devices", calls.append)
    cluster.initialize_distributed(coordinator, 2, 0)
    options, _barrier = calls
    assert options["coordinator_bind_address"] == expected


@pytest.mark.parametrize("arguments", [("host0", 2, 0), ("host0:1", 2, 2), (None, 2, 0)])
def test_invalid_host_flags_are_refused(arguments):
    with pytest.raises(oj.InputError, match="--coordinator HOST:PORT"):
        cluster.initialize_distributed(*arguments)
