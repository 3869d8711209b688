"""Multi-host jobs and their faults, as real processes on loopback."""

import json
import os
import re
import signal
import subprocess

import psutil
import pytest

from ota_jax.training.run_directory import read_metrics
from tests.data import layouts
from tests.processes import TINY_RUN, wait_for_exit, wait_until

pytestmark = pytest.mark.slow

COMMON = "--batch-size", 4, "--image-size", 64, "--pictures", 0, "--steps", 3
DETR = "detr-mini", "--set", "detector.transformer.decoder_layers=1"
RUNS = {
    "yolox-ota": (
        *("yolox-mini", "--assigner", "ota"),
        *("--set", "detector.width=0.0625", "slots=2", "optimizer.rate=1e-4"),
    ),
    "detr-device": (*DETR, "assigner.solver=device", "detector.transformer.dropout=0.1"),
    "detr-host": (*DETR, "assigner.solver=host"),
}
SET_HEARTBEAT_TIMEOUT = """
from ota_jax.training import cluster
assert cluster.HEARTBEAT_TIMEOUT_SECONDS
cluster.HEARTBEAT_TIMEOUT_SECONDS = 10
"""


@pytest.fixture
def train(launch, tmp_path):
    data = layouts.create_voc_dataset(tmp_path / "data")

    def start_training(name, *flags, **options):
        return launch("train", *flags, "--data", data, "--out", tmp_path / name, **options)

    return start_training


def get_losses(directory):
    return {record["step"]: record["loss"] for record in read_metrics(directory)}


def read_result(directory):
    return json.loads((directory / "result.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_two_hosts_match_one_device(train, tmp_path, name):
    flags = *RUNS[name], *COMMON
    sharding = ["--shard-state"] if name == "detr-device" else []
    wait_for_exit(train("one", *flags) + train("four", *flags, *sharding, hosts=2, devices=2))
    assert get_losses(tmp_path / "four") == pytest.approx(get_losses(tmp_path / "one"), rel=2e-3)
    expected = read_result(tmp_path / "one")
    actual = read_result(tmp_path / "four")
    for key in "AP", "AR100", "padding", "dropped_objects":
        assert actual[key] == pytest.approx(expected[key], abs=1e-3)


def test_sigterm_lost_host_and_damaged_shard(train, tmp_path):
    flags = *TINY_RUN, "slots=1", "--steps", 150, "--save-every", 60, "--eval-every", 150
    directory = tmp_path / "run"
    reference = train("reference", *flags)

    job = train("run", *flags, hosts=2, devices=2)
    wait_until(lambda: 10 in get_losses(directory), job)
    job[1].send_signal(signal.SIGTERM)
    outputs = wait_for_exit(job, os.EX_TEMPFAIL)
    (checkpoint,) = directory.glob("checkpoints/[0-9]*")
    assert all(f"Stopped and saved at step {checkpoint.name}." in output for output in outputs)

    job = train("run", *flags, "--shard-state", hosts=2, devices=2, prelude=SET_HEARTBEAT_TIMEOUT)
    wait_until(lambda: (directory / "checkpoints/120").exists(), job)
    job[1].kill()
    assert job[0].wait(timeout=60)

    for path in directory.glob("checkpoints/120/state/ocdbt.process_1/d/*"):
        os.truncate(path, 10)
    output, _ = wait_for_exit(train("run", *flags, hosts=2))
    assert "is damaged" in output
    assert "Resuming at step 60" in output

    (directory / "weights.safetensors").unlink()
    assert "Restored" in wait_for_exit(train("run", *flags, devices=2))[0]
    wait_for_exit(reference)
    assert get_losses(directory) == pytest.approx(get_losses(tmp_path / "reference"), rel=2e-3)
    dropped_objects = read_result(tmp_path / "reference")["dropped_objects"]
    assert read_result(directory)["dropped_objects"] == dropped_objects > 100


def test_other_hosts_reuse_compiled_step_on_resume(train, tmp_path):
    def start_job(attempt):
        def get_environment(index):
            return {
                "JAX_COMPILATION_CACHE_DIR": None,
                "XDG_CACHE_HOME": tmp_path / f"cache-{attempt}-{index}",
                "JAX_LOG_COMPILES": 1,
            }

        return train("run", *TINY_RUN, "--steps", 10**5, hosts=2, get_environment=get_environment)

    for attempt in range(2):
        job = start_job(attempt)
        wait_until(lambda job=job: "/100000\n" in job[0].output, job)
        job[0].terminate()
        outputs = wait_for_exit(job, os.EX_TEMPFAIL)
        hits = [bool(re.search("cache hit for 'jit__train_step'", output)) for output in outputs]
        assert hits[0] == bool(attempt)
    assert hits == [True, True]


def test_hosts_may_open_data_minutes_apart(train, tmp_path):
    prelude = """
import sys, time
from ota_jax.data import sources
open_training = sources.open_training
delay = 125 * int(sys.argv[-1])
sources.open_training = lambda *args, **kwargs: time.sleep(delay) or open_training(*args, **kwargs)
"""
    wait_for_exit(train("run", *TINY_RUN, "--steps", 2, hosts=2, prelude=prelude))
    assert read_result(tmp_path / "run")["steps"] == 2


def test_unshared_output_directory_is_reported_on_all_hosts(launch, tmp_path):
    job = launch(
        *("train", *TINY_RUN, "--data", "generated", "--out", "~/run"),
        hosts=2,
        get_environment=lambda index: {"HOME": tmp_path / str(index)},
    )
    assert all("is not shared with host 0" in output for output in wait_for_exit(job, status=2))


def test_sigterm_to_process_group_with_workers_saves(train, tmp_path):
    flags = *TINY_RUN, "--steps", 100, "--eval-every", 100
    (process,) = job = train("processes", *flags, "--workers", 2)

    def find_workers():
        children = psutil.Process(process.pid).children()
        return [child for child in children if "spawn_main" in " ".join(child.cmdline())]

    wait_until(find_workers, job)  # The workers are still importing.
    os.killpg(process.pid, signal.SIGTERM)
    (output,) = wait_for_exit(job, os.EX_TEMPFAIL)
    assert "Traceback" not in output

    (process,) = job = train("processes", *flags, "--workers", 2)
    wait_until(lambda: 10 in get_losses(tmp_path / "processes"), job)
    workers = find_workers()
    process.kill()
    wait_until(lambda: not any(map(is_running, workers)), timeout=20)

    job = train("processes", *flags, "--workers", 2, "--profile")
    assert "Resuming at step 1 " in wait_for_exit(job + train("threads", *flags))[0]
    assert get_losses(tmp_path / "processes") == get_losses(tmp_path / "threads")
    assert list(tmp_path.glob("processes/tensorboard/plugins/profile/*/*.xplane.pb"))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("size", ["12k", "64k", "3m"])
def test_full_disk_ends_with_a_short_message(train, tmp_path, size):
    directory = tmp_path / "run"
    directory.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", directory]
    ).returncode:
        pytest.skip("Mounting a small file system needs root")
    try:
        job = train("run", *TINY_RUN, "--steps", 500, "--save-every", 100)
        (output,) = wait_for_exit(job, status=1)
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)
    assert "Traceback" not in output
    assert len(output.splitlines()) < 15
    assert "No space left on device" in output.splitlines()[-1]
