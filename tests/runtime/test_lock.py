import errno
import fcntl
import os
import socket
import time

import pytest
from etils import epath

import ota_jax as oj
from ota_jax.runtime import lock
from ota_jax.runtime.lock import DirectoryLock
from tests.processes import wait_until


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(lock, "LEASE_TIMEOUT_SECONDS", 2.0)
    return epath.Path(tmp_path)


def disable_flock(monkeypatch, error_number):
    def flock(*_):
        if error_number:
            raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", flock)


def write_orphaned_lease(directory, host):
    (directory / ".leases").mkdir()
    (directory / ".leases" / f"{host}@1234").touch()
    (directory / ".lock").write_text(f"1234\n{host}\n")


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, 0])
def test_live_holder_on_another_node_is_a_conflict(directory, monkeypatch, error_number):
    """With `error_number` 0, flock succeeds but is local to each node."""
    disable_flock(monkeypatch, error_number)
    with DirectoryLock(directory) as holder:
        monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
        with pytest.raises(oj.InputError, match="Another process"), DirectoryLock(directory):
            pass
        holder.verify_ownership()
    assert list((directory / ".leases").iterdir()) == []


def test_killed_holder_expires_without_flock(directory, monkeypatch):
    disable_flock(monkeypatch, errno.ENOSYS)
    write_orphaned_lease(directory, "another-node")
    start_time = time.monotonic()
    with DirectoryLock(directory):
        assert time.monotonic() - start_time > 1.5
        assert len(list((directory / ".leases").iterdir())) == 1


def test_killed_holder_on_this_machine_causes_no_wait(directory, capsys):
    write_orphaned_lease(directory, socket.gethostname())
    with DirectoryLock(directory):
        assert "Waiting" not in capsys.readouterr().err


def test_holder_detects_takeover(directory):
    def is_takeover_detected():
        try:
            holder.verify_ownership()
        except oj.InputError:
            return True
        for lease in directory.glob(".leases/*"):
            lease.unlink()
        return False

    with DirectoryLock(directory) as holder:
        wait_until(is_takeover_detected, timeout=10)
