"""An exclusive lock on a directory, on any storage and across machines.

A contender writes a lease file and then lists the directory, so of two contenders at least one
sees the other. The holder rewrites its lease periodically, and a lease that is not rewritten
expires. Ages are differences of modification times, so the hosts' clocks do not matter.
"""

import contextlib
import socket
import threading
import time
import uuid
from typing import Self

import filelock
from etils import epath

from ota_jax.errors import InputError
from ota_jax.runtime import storage
from ota_jax.runtime.console import log_message

LEASE_RENEWAL_SECONDS = 5.0
LEASE_TIMEOUT_SECONDS = 45.0


class DirectoryLock(contextlib.ExitStack):
    """Holds the lock on `directory` inside a `with` block, or raises `InputError`."""

    def __init__(self, directory: epath.Path) -> None:
        super().__init__()
        self._directory = directory
        self._host_prefix = f"{socket.gethostname()}@"
        self._lease = directory / ".leases" / f"{self._host_prefix}{uuid.uuid4().hex}"
        self._is_lost = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            has_flock = self._acquire_flock(stack)
            storage.write_bytes(self._lease, b"")
            stack.callback(self._lease.unlink, missing_ok=True)
            self._wait_for_other_leases(has_flock)
            is_released = threading.Event()
            thread = threading.Thread(target=self._renew_lease, args=(is_released,), daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(is_released.set)
            self.enter_context(stack.pop_all())
        return self

    def verify_ownership(self) -> None:
        """Raise `InputError` if another process took over while this one was suspended."""
        if self._is_lost:
            raise InputError(f"Another process has taken over {self._directory}.")

    def _create_conflict_error(self) -> InputError:
        return InputError(f"Another process is training in {self._directory}.")

    def _acquire_flock(self, stack: contextlib.ExitStack) -> bool:
        """Return whether `flock` is held. It settles a conflict on one machine without a delay."""
        if storage.is_url(self._directory):
            return False
        lock = filelock.FileLock(self._directory / ".lock", timeout=0, fallback_to_soft=False)
        try:
            stack.enter_context(lock)
        except filelock.Timeout:
            raise self._create_conflict_error() from None
        except OSError:  # The file system has no flock.
            return False
        return True

    def _wait_for_other_leases(self, has_flock: bool) -> None:
        """Return once all other leases have expired. One that is renewed meanwhile is a conflict."""
        initial_leases = None
        while True:
            leases = storage.list_files(self._lease.parent)
            now = leases.pop(self._lease.name).modified_time
            for name, lease in list(leases.items()):
                # A live holder on this machine would have had the flock.
                is_dead = has_flock and name.startswith(self._host_prefix)
                if is_dead or now - lease.modified_time > LEASE_TIMEOUT_SECONDS:
                    (self._lease.parent / name).unlink(missing_ok=True)
                    del leases[name]
            leases = {name: lease for name, lease in leases.items() if not name.startswith(".")}
            if not leases:
                return
            if initial_leases is None:
                initial_leases = leases
                log_message(
                    f"{self._directory} is locked. Waiting up to {LEASE_TIMEOUT_SECONDS:.0f} s "
                    "for the lock to expire."
                )
            elif leases.items() - initial_leases.items():
                raise self._create_conflict_error()
            time.sleep(LEASE_RENEWAL_SECONDS / 3)
            storage.write_bytes(self._lease, b"")

    def _renew_lease(self, is_released: threading.Event) -> None:
        while not is_released.wait(LEASE_RENEWAL_SECONDS):
            # After a storage failure, the next renewal is the retry.
            with contextlib.suppress(Exception):
                if self._lease.name not in storage.list_files(self._lease.parent):
                    self._is_lost = True
                    return
                storage.write_bytes(self._lease, b"")
