import itertools
import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from etils import epath

import ota_jax as oj
from ota_jax.errors import TrainingInterrupted
from ota_jax.training import loop
from ota_jax.training.callbacks import BestModel
from ota_jax.training.checkpoints import CheckpointWriter
from ota_jax.training.run_directory import read_metrics
from ota_jax.training.step import State
from ota_jax.training.step_timer import StepTimer
from tests.scenes import make_tiny_data, make_tiny_recipe

RECIPE = make_tiny_recipe("fcos-mini", "fcos", steps=40, average=0.99)
OPTIONS_WITHOUT_PLOTS = oj.Options(pictures=0, save_every=15)


def read_losses(directory):
    return [(line["step"], line["loss"]) for line in read_metrics(directory)]


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference_run")
    oj.train(RECIPE, *make_tiny_data(), directory, OPTIONS_WITHOUT_PLOTS)
    return directory


def call_at_step(monkeypatch, step, action):
    """Call `action` while the batch of this step is fetched."""
    fetch_batch = StepTimer.fetch_batch
    steps = itertools.count(1)

    def fetch_and_call(timer, batches):
        if next(steps) == step:
            action()
        return fetch_batch(timer, batches)

    monkeypatch.setattr(StepTimer, "fetch_batch", fetch_and_call)


def assert_resumes_exactly(directory, reference_run):
    oj.train(RECIPE, *make_tiny_data(), directory, OPTIONS_WITHOUT_PLOTS)
    assert read_losses(directory) == read_losses(reference_run)
    expected = (reference_run / "weights.safetensors").read_bytes()
    assert (directory / "weights.safetensors").read_bytes() == expected


def test_run_directory_contents(reference_run):
    result = json.loads((reference_run / "result.json").read_text())
    assert [step for step, _ in read_losses(reference_run)] == [1, 10, 20, 30, 40]
    assert (result["images"], result["classes"], result["compilations"]) == (5, 3, 1)
    assert result["AP"] == oj.evaluate(oj.load(reference_run), make_tiny_data()[1]).summary()["AP"]
    assert result["seconds_per_step"] > 0 and any((reference_run / "tensorboard").iterdir())
    assert sorted(path.name for path in (reference_run / "checkpoints").glob("[0-9]*")) == [
        "30",
        "40",
    ]


def test_speed_is_measured_with_a_checkpoint_at_every_step(tmp_path):
    options = oj.Options(pictures=0, save_every=1)
    result = oj.train(RECIPE.set("steps", 3), *make_tiny_data(), tmp_path, options)
    assert result["seconds_per_step"] > 0
    assert {"images_per_second", "data_wait"} <= read_metrics(tmp_path)[-1].keys()


def test_sigterm_saves_and_the_run_resumes_exactly(reference_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call_at_step(monkeypatch, 23, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(TrainingInterrupted, match="step 23"):
        oj.train(RECIPE, *make_tiny_data(), "run", OPTIONS_WITHOUT_PLOTS)
    with pytest.raises(oj.InputError, match="Repeat its train command to resume it"):
        oj.load("run")
    assert_resumes_exactly(tmp_path / "run", reference_run)


def test_resumes_after_crash_with_partial_checkpoint(reference_run, tmp_path, monkeypatch):
    call_at_step(monkeypatch, 34, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        oj.train(RECIPE, *make_tiny_data(), tmp_path, OPTIONS_WITHOUT_PLOTS)
    partial = (tmp_path / "checkpoints/30").rename(tmp_path / "checkpoints/30.orbax-checkpoint-tmp")
    (partial / "_CHECKPOINT_METADATA").unlink()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4')
    assert_resumes_exactly(tmp_path, reference_run)


def test_a_full_disk_is_reported_and_loses_nothing(reference_run, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    initial = resource.getrlimit(resource.RLIMIT_FSIZE)
    call_at_step(
        monkeypatch, 29, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, initial[1]))
    )
    try:
        with pytest.raises(OSError, match=r"checkpoint could not be written|too large"):
            oj.train(RECIPE, *make_tiny_data(), tmp_path, OPTIONS_WITHOUT_PLOTS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, initial)
    assert not (tmp_path / "checkpoints/30").exists()
    assert_resumes_exactly(tmp_path, reference_run)


def truncate_largest_file(directory):
    path = max(filter(Path.is_file, directory.rglob("*")), key=os.path.getsize)
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "damage",
    [
        truncate_largest_file,
        lambda directory: shutil.rmtree(directory / "state"),
        lambda directory: (directory / "state/_METADATA").write_text("{"),
    ],
)
def test_damaged_checkpoint_is_kept_and_previous_one_resumes(
    reference_run, tmp_path, capsys, damage
):
    directory = shutil.copytree(reference_run, tmp_path / "run")
    (directory / "result.json").unlink()
    damage(directory / "checkpoints/40")
    assert_resumes_exactly(directory, reference_run)
    messages = capsys.readouterr().err
    assert "checkpoints/40 is damaged" in messages
    assert "Resuming at step 30" in messages
    assert (directory / "damaged_checkpoints/40/commit_success.txt").exists()


def test_nothing_changes_if_no_checkpoint_is_readable(reference_run, tmp_path):
    directory = shutil.copytree(reference_run, tmp_path / "run")
    (directory / "result.json").unlink()
    for step in "30", "40":
        truncate_largest_file(directory / "checkpoints" / step)
    paths = set(directory.rglob("*"))
    with pytest.raises(oj.InputError, match="No earlier checkpoint is readable"):
        oj.train(RECIPE, *make_tiny_data(), directory, OPTIONS_WITHOUT_PLOTS)
    assert set(directory.rglob("*")) == paths
    assert read_losses(directory) == read_losses(reference_run)


def test_finished_run_restores_deleted_weights(reference_run, tmp_path):
    directory = shutil.copytree(reference_run, tmp_path / "run")
    (directory / "weights.safetensors").unlink()
    assert_resumes_exactly(directory, reference_run)
    assert (directory / "result.json").read_bytes() == (reference_run / "result.json").read_bytes()
    (directory / "weights.safetensors").unlink()
    shutil.rmtree(directory / "checkpoints")
    with pytest.raises(oj.InputError, match="nor a checkpoint"):
        oj.train(RECIPE, *make_tiny_data(), directory, OPTIONS_WITHOUT_PLOTS)
    assert read_losses(directory) == read_losses(reference_run)


def test_best_model_survives_loss_of_its_metrics(reference_run, tmp_path):
    model = oj.load(reference_run)
    path = epath.Path(tmp_path / "best.safetensors")
    BestModel(path, []).on_evaluation(800, model, {"AP": 0.5})
    resumed = BestModel(path, [{"step": 400, "AP": 0.3}])
    resumed.on_evaluation(600, replace(model, assigner="worse"), {"AP": 0.4})
    assert resumed.score == {"step": 800, "AP": 0.5}
    assert oj.load(path).assigner == "fcos"


@pytest.mark.external
def test_tensorboard_reads_the_events(reference_run):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = (
        accumulator.EventAccumulator(str(reference_run / "tensorboard")).Reload().Scalars("loss")
    )
    assert [(event.step, event.value) for event in events] == read_losses(reference_run)


def test_checkpoints_do_not_leak_threads(tmp_path):
    state, initial = State(*[{"a": np.zeros(3)}] * 8), set(threading.enumerate())
    with CheckpointWriter(epath.Path(tmp_path), keep=1) as checkpoints:
        for step in range(1, 21):
            checkpoints.save(step, state, {})
    assert len(set(threading.enumerate()) - initial) < 10


def test_different_run_is_refused_with_the_differences(reference_run):
    data, validation = make_tiny_data()
    with pytest.raises(oj.InputError, match="seed was 0 and is now 1"):
        oj.train(RECIPE.set("seed", 1), data, validation, reference_run)
    with pytest.raises(oj.InputError, match=r"train was 24 images.* and is now 23 images"):
        oj.train(RECIPE, replace(data, records=data.records[1:]), validation, reference_run)


def test_setting_newer_than_the_run_is_compared_with_its_default(reference_run, tmp_path):
    config = json.loads((reference_run / "config.json").read_text())
    del config["settings"]["optimizer.bias_rate_multiplier"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(
        oj.InputError, match=r"optimizer.bias_rate_multiplier was 1.0 and is now 2.0"
    ):
        oj.train(RECIPE.set("optimizer.bias_rate_multiplier", 2), *make_tiny_data(), tmp_path)


def test_locked_directory_is_refused_and_its_run_continues(reference_run, tmp_path, monkeypatch):
    def start_concurrent_run():
        with pytest.raises(oj.InputError, match="Another process is training"):
            ThreadPoolExecutor().submit(
                oj.train, RECIPE, *make_tiny_data(), tmp_path, OPTIONS_WITHOUT_PLOTS
            ).result()
        attempts.append(True)

    attempts = []
    call_at_step(monkeypatch, 17, start_concurrent_run)
    assert_resumes_exactly(tmp_path, reference_run)
    assert attempts


@pytest.mark.slow
def test_a_run_of_format_1_opens_and_resumes(tmp_path, monkeypatch):
    """Release 0.1.0 wrote this run, and stopped it halfway. The figures are those that it gives."""
    shutil.unpack_archive(Path(__file__).parent / "format_1.tar.xz", tmp_path, filter="data")
    recipe = make_tiny_recipe("yolox-mini", steps=20, detector__width=1 / 32, slots=12)
    model = oj.load(tmp_path)
    assert (
        model.weights.keys() == model.detector.get_weight_shapes().keys()
        and len(model.classes) == 3
    )
    assert sum(float(abs(w).sum()) for w in model.weights.values()) == pytest.approx(96894.86)
    sums = []

    restore_checkpoint = loop.restore_checkpoint

    def restore_and_sum(*arguments):
        checkpoint = restore_checkpoint(*arguments)
        state = checkpoint.state
        sums.extend(sum(float(abs(x).sum()) for x in jax.tree.leaves(field)) for field in state)
        return checkpoint

    monkeypatch.setattr(loop, "restore_checkpoint", restore_and_sum)
    result = oj.train(recipe, *make_tiny_data(), tmp_path, OPTIONS_WITHOUT_PLOTS)
    assert sums == pytest.approx([10, 0, 3265.674, 93722.27, 7377.220, 96894.85, 0, 0])
    assert [step for step, _ in read_losses(tmp_path)] == [1, 10, 20] and result["skipped"] == 0


def test_directory_with_other_results_is_refused(tmp_path):
    (tmp_path / "result.json").write_text("{}")
    with pytest.raises(oj.InputError, match=r"already holds result\.json"):
        oj.train(RECIPE, *make_tiny_data(), tmp_path)


@pytest.mark.slow
def test_repeated_non_finite_steps_stop_the_run(tmp_path):
    with pytest.raises(oj.InputError, match="not finite for 10 steps"):
        oj.train(
            RECIPE.set("optimizer.rate", 1e30), *make_tiny_data(), tmp_path, OPTIONS_WITHOUT_PLOTS
        )
