"""Run `ota-jax` as real processes on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

MAIN = "from ota_jax.cli.main import main; raise SystemExit(main())"
TINY_RUN = (
    *("fcos-mini", "--assigner", "fcos", "--batch-size", "4", "--image-size", "64"),
    *("--pictures", "0", "--set", "detector.depth=0", "optimizer.rate=1e-5"),
)
CPU_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "--xla_backend_optimization_level=0",  # Compiles faster.
}


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Process(subprocess.Popen):
    """A process in its own group, whose output goes to a temporary file."""

    def __init__(self, command, environment=None):
        self.log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        merged = os.environ | (environment or {})
        super().__init__(
            list(map(str, command)),
            env={name: str(value) for name, value in merged.items() if value is not None},
            stdout=self.log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    @property
    def output(self):
        return os.pread(self.log.fileno(), 1 << 26, 0).decode(errors="replace")

    def kill_group(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()


def start_job(*arguments, hosts=1, devices=1, prelude="", get_environment=lambda index: {}):
    """Start one process per host. `prelude` is Python code that runs before the command."""
    address = f"127.0.0.1:{find_free_port()}"
    processes = []
    for index in range(hosts):
        command = [sys.executable, "-c", f"{prelude}\n{MAIN}", *arguments]
        if hosts > 1:
            command += ["--coordinator", address, "--hosts", hosts, "--host", index]
        environment = CPU_ENVIRONMENT | {"JAX_NUM_CPU_DEVICES": devices} | get_environment(index)
        processes.append(Process(command, environment))
    return processes


def wait_for_exit(processes, status=0, timeout=400):
    """Check the exit status of each process, and return their outputs."""
    statuses = [process.wait(timeout) for process in processes]
    outputs = [process.output for process in processes]
    assert statuses == [status] * len(processes), "\n".join(outputs)
    return outputs


def wait_until(condition, processes=(), timeout=300):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        for process in processes:
            assert process.poll() is None, process.output
        time.sleep(0.05)
