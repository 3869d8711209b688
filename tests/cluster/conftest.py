"""Servers for the cluster tests. They start only in a network namespace with nothing but loopback."""

import socket
import sys
import uuid
from pathlib import Path

import pytest

from ota_jax.runtime.storage import parse_path
from tests.processes import Process, find_free_port, wait_until


@pytest.fixture(scope="session", autouse=True)
def require_loopback_only():
    routes = Path("/proc/net/route")
    if not routes.exists() or routes.read_text().splitlines()[1:]:
        pytest.skip("Run this under .ci/with-loopback-only")


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="session")
def emulator(require_loopback_only):
    """Serve gs://bucket. Clients are anonymous, and look up no credentials or metadata."""
    import fsspec.config

    port = find_free_port()
    address = f"127.0.0.1:{port}"
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host", "127.0.0.1"]
    server = Process([*command, "--port", port, "--in-memory", "-q", "--default-bucket", "bucket"])
    environment = {
        "STORAGE_EMULATOR_HOST": f"http://{address}",
        "CLOUD_STORAGE_EMULATOR_ENDPOINT": f"http://{address}",
        "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test",
        "FSSPEC_GCS": '{"token": "anon"}',
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "NO_GCE_CHECK": "true",
    } | dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"], address)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        for name in "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY":
            patch.delenv(name, raising=False)
        fsspec.config.set_conf_env(fsspec.config.conf)
        wait_until(lambda: is_listening(port), [server])
        yield
    server.kill_group()


@pytest.fixture
def bucket(emulator, tmp_path, monkeypatch):
    """Return an empty prefix. Nothing may appear in the working directory."""
    working_directory = tmp_path / "working_directory"
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    yield parse_path(f"gs://bucket/{uuid.uuid4().hex}")
    assert list(working_directory.iterdir()) == []
