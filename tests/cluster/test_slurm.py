"""The manual's `srun` line, on a real Slurm cluster of two nodes with two mock GPUs each."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.data import layouts
from tests.processes import CPU_ENVIRONMENT, TINY_RUN, Process, wait_for_exit, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("slurmd"), reason="Slurm is not installed"),
]

NODES = "127.0.0.1", "127.0.0.2"
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
GresTypes=gpu
SlurmdParameters=config_overrides
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/controller.pid
SlurmdPidFile={directory}/%n.pid
NodeName=127.0.0.1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=2 Gres=gpu:2
NodeName=127.0.0.2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=2 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("slurm")
    host = socket.gethostname().partition(".")[0]
    (directory / "slurm.conf").write_text(CONFIGURATION.format(host=host, directory=directory))
    (directory / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
    daemons = [Process(["slurmctld", "-D"])]
    daemons += [Process(["slurmd", "-D", "-N", node]) for node in NODES]

    def are_nodes_idle():
        query = subprocess.run(["sinfo", "-hNo", "%t"], capture_output=True, text=True)
        return query.stdout.split() == ["idle"] * len(NODES)

    try:
        wait_until(are_nodes_idle, daemons, timeout=60)
        yield
        subprocess.run(["scancel", "--signal=KILL", "--user=root"], check=True)
    finally:
        for daemon in daemons:
            daemon.kill_group()


def test_documented_srun_line_trains(slurm, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/scale.md").read_text()
    (line,) = re.findall(r"^srun .* ota-jax train .*", manual, re.MULTILINE)
    replacements = {
        "detr-r50": shlex.join(TINY_RUN) + " --steps 3",
        "COCO": str(layouts.create_voc_dataset(tmp_path / "data")),
        "RUN": str(tmp_path / "run"),
        "--workers 8": "--workers 1",
    }
    line = re.sub(r"(?<=--nodes )\d+|(?<=-per-node )\d+", "2", line)
    line = re.sub("|".join(replacements), lambda match: replacements[match[0]], line)
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    job = Process(shlex.split(line), CPU_ENVIRONMENT | {"PATH": search_path})
    (output,) = wait_for_exit([job])
    assert output.count("with 4 cpu device(s)") == 1
    assert json.loads((tmp_path / "run/result.json").read_text())["steps"] == 3
