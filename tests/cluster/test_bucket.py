"""Every command, with its inputs and outputs in an emulated Cloud Storage bucket."""

import json
import os
import signal
import time

import numpy as np
import pytest

import ota_jax as oj
from ota_jax.runtime import lock, storage
from ota_jax.training.run_directory import read_metrics
from tests.data import layouts
from tests.data.test_tfds import prepare_voc
from tests.processes import TINY_RUN, wait_for_exit, wait_until

pytestmark = pytest.mark.slow


def upload(directory, destination):
    for path in directory.rglob("*"):
        if path.is_file():
            storage.write_bytes(destination / path.relative_to(directory), path.read_bytes())
    return destination


def get_losses(directory):
    return {record["step"]: record["loss"] for record in read_metrics(directory)}


def read_json(path):
    return json.loads(path.read_bytes())


def test_two_hosts_stop_and_resume_then_every_command_works(bucket, launch, tmp_path):
    local_data = layouts.create_voc_dataset(tmp_path / "data")
    data = upload(local_data, bucket / "data")
    run = bucket / "run"
    flags = *TINY_RUN, "--steps", 300, "--save-every", 100, "--eval-every", 100
    command = "train", *flags, "--data", data, "--out", run

    job = launch(*command, "--workers", 1, "--profile", hosts=2)
    wait_until(lambda: 20 in get_losses(run), job)
    for process in job:
        os.killpg(process.pid, signal.SIGSTOP)
    assert not (run / "result.json").exists()
    for process in job:
        os.killpg(process.pid, signal.SIGTERM)
        os.killpg(process.pid, signal.SIGCONT)
    assert "Stopped and saved" in wait_for_exit(job, os.EX_TEMPFAIL)[0]
    history = read_metrics(run)
    assert list(run.glob("tensorboard/plugins/profile/*/*.xplane.pb"))

    outputs = wait_for_exit(launch(*command, hosts=2))
    assert "Resuming at step" in outputs[0]
    assert "Traceback" not in "".join(outputs)
    assert read_metrics(run)[: len(history)] == history
    wait_for_exit(launch("train", *flags, "--data", local_data, "--out", tmp_path / "local"))
    assert get_losses(run) == pytest.approx(get_losses(tmp_path / "local"), rel=2e-3)
    result = read_json(run / "result.json")
    assert result["best_AP"] == max(record.get("AP", 0) for record in read_metrics(run))
    assert sorted(path.name for path in run.glob("checkpoints/[0-9]*")) == ["200", "300"]

    detections = bucket / "eval/detections.json"
    wait_for_exit(launch("eval", run, "--data", data, "--out", bucket / "eval", hosts=2))
    jobs = [
        launch("score", detections, "--data", data, "--out", bucket / "score"),
        launch("predict", run, data, "--out", bucket / "predict"),
        launch("inspect", data, "--out", bucket / "inspect"),
        launch("export", run / "best.safetensors", "--out", bucket / "model.jax"),
        launch("explain", run, "--data", data, "--assigners", "fcos", "--out", bucket / "explain"),
    ]
    for job in jobs:
        wait_for_exit(job)
    for name in "eval", "score":
        assert read_json(bucket / name / "result.json")["AP"] == pytest.approx(
            result["AP"], abs=1e-4
        )
    image_count = read_json(bucket / "inspect/result.json")["images"]
    assert len(list(bucket.glob("predict/pictures/*.jpg"))) == image_count
    assert read_json(bucket / "model.jax.json")["canvas"] == [64, 64]
    assert list(bucket.glob("explain/*.png"))

    (run / "weights.safetensors").unlink()
    storage.write_bytes(run / "checkpoints/300/state/manifest.ocdbt", b"damaged")
    (output,) = wait_for_exit(launch(*command))
    assert "Resuming at step 200" in output
    assert (run / "damaged_checkpoints/300/state/manifest.ocdbt").read_bytes() == b"damaged"
    assert len(oj.load(run).classes) == 3


def test_second_job_is_refused_and_killed_job_expires(bucket, launch):
    command = "train", *TINY_RUN, "--steps", 10**6, "--data", "generated", "--out", bucket
    (first,) = launch(*command)
    wait_until(lambda: get_losses(bucket), [first])
    for output in wait_for_exit(launch(*command, hosts=2), status=2):
        assert "Another process is training" in output
    assert first.poll() is None
    first.kill_group()
    prelude = "from ota_jax.runtime import lock; lock.LEASE_TIMEOUT_SECONDS = 12"
    job = launch(*command, prelude=prelude)
    wait_until(lambda: "Training for" in job[0].output, job)


def test_lock_is_released(bucket):
    start_time = time.monotonic()
    for _ in range(2):
        with lock.DirectoryLock(bucket):
            assert bucket.exists()
    assert not bucket.exists()
    assert time.monotonic() - start_time < lock.LEASE_TIMEOUT_SECONDS


def test_append_uploads_are_linear_in_file_size(bucket, monkeypatch):
    monkeypatch.setattr(storage, "UPLOAD_INTERVAL_SECONDS", 0)
    sizes = []
    write_bytes = storage.write_bytes
    monkeypatch.setattr(
        storage,
        "write_bytes",
        lambda path, data: sizes.append(len(data)) or write_bytes(path, data),
    )
    file = storage.AppendOnlyFile(bucket / "log", b"x" * 100_000)
    for _ in range(300):
        file.append(b"0123456789")
        time.sleep(0.001)
    file.flush()
    assert (bucket / "log").read_bytes() == b"x" * 100_000 + b"0123456789" * 300
    assert len(sizes) <= 5


@pytest.mark.parametrize(
    "layout", [layouts.create_coco_dataset, layouts.create_voc_dataset, layouts.create_yolo_dataset]
)
def test_dataset_equals_local_copy(bucket, tmp_path, layout):
    directory = layout(tmp_path / "data")
    actual = oj.open_dataset(upload(directory, bucket))
    expected = oj.open_dataset(directory)
    assert actual.compute_fingerprint() == expected.compute_fingerprint()
    np.testing.assert_array_equal(actual[0].image, expected[0].image)


def test_single_annotation_file_opens(bucket, tmp_path):
    directory = layouts.create_coco_dataset(tmp_path / "data")
    path = min(directory.rglob("*.json"))
    actual = oj.open_dataset(upload(directory, bucket) / path.relative_to(directory))
    assert actual.compute_fingerprint() == oj.open_dataset(path).compute_fingerprint()


def test_tfds_in_bucket_trains_with_workers(bucket, launch, tmp_path, monkeypatch):
    prepare_voc(tmp_path / "tfds", tmp_path / "source")
    monkeypatch.setenv("TFDS_DATA_DIR", str(upload(tmp_path / "tfds", bucket / "tfds")))
    flags = "--steps", 2, "--data", "tfds:voc", "--workers", 1, "--out", bucket / "run"
    wait_for_exit(launch("train", *TINY_RUN, *flags))
    assert read_json(bucket / "run/result.json")["steps"] == 2
    assert len(storage.list_files(bucket / "tfds/.ota_jax")) == 2


def test_missing_bucket_is_reported_in_one_line(bucket, launch):
    job = launch("inspect", "generated", "--split", "val", "--out", "gs://absent/report")
    (output,) = wait_for_exit(job, status=1)
    assert "Traceback" not in output
    assert "the bucket does not exist" in output


def test_selftest_on_two_hosts(bucket, launch):
    output, _ = wait_for_exit(launch("selftest", "--out", bucket, hosts=2, devices=2))
    assert "mesh {'data': 4}" in output
    assert output.count("\nok ") == len(oj.ASSIGNERS) + 6
    assert not bucket.exists()
