import pytest

from ota_jax.training.step_timer import StepTimer


@pytest.fixture
def clock(monkeypatch):
    state = {"seconds": 0}
    monkeypatch.setattr("time.perf_counter", lambda: state["seconds"])
    return state


def test_steps_that_complete_together_share_their_time(clock):
    timer = StepTimer(batch_size=8)
    timer.restart(0)
    for clock["seconds"], completed_step in (1, 0), (4, 2), (5, 2), (6, 3):
        timer.record_completion(completed_step)
    assert timer.seconds_per_step == 2
    timer.fetch_batch(iter([None]))
    assert timer.get_recent_metrics()["images_per_second"] == 4


def test_compilation_and_pauses_are_excluded(clock):
    timer = StepTimer(batch_size=8)
    timer.restart(0)
    timer.record_batch_shape((8, 64, 64, 3))
    clock["seconds"] = 30
    timer.record_completion(1)
    assert timer.seconds_per_step is None
    clock["seconds"] = 50
    timer.restart(1)
    clock["seconds"] = 52
    timer.record_completion(2)
    assert timer.seconds_per_step == 2
