"""Runs that earlier releases wrote open with the same settings and detections, and resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ota_jax as oj
from tests.releases.create_runs import RUNS, create_data


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format_1")
    shutil.unpack_archive(Path(__file__).parent / "format_1.tar.xz", directory, filter="data")
    return directory


@pytest.mark.parametrize("name", RUNS)
def test_settings_are_restored(runs, name):
    stored = json.loads((runs / name / "config.json").read_text())["settings"]
    stored["optimizer.backbone_rate_multiplier"] = stored.pop("optimizer.backbone_rate")
    del stored["train"], stored["validation"]
    recipe = oj.recipe(runs / name / "config.json")
    assert stored.items() <= recipe.settings().items()
    model = oj.load(runs / name)
    expected = recipe.detector.for_inference()
    assert model.detector == expected
    assert model.weights.keys() == expected.get_weight_shapes().keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_detections_match_and_run_resumes(runs, name, capsys):
    directory = runs / name
    expected = json.loads((directory / "expected.json").read_text())
    recipe = oj.recipe(directory / "config.json")
    data = create_data(recipe.detector.panoptic)
    detections = oj.load(directory)(data[1][0].image, limit=5)
    assert detections.labels.tolist() == expected["labels"] != []
    np.testing.assert_allclose(detections.scores, expected["scores"], rtol=1e-4)
    np.testing.assert_allclose(detections.boxes, expected["boxes"], atol=1e-2)
    result = oj.train(recipe, *data, directory, oj.Options(pictures=0))
    assert "Resuming at step 2 of 4" in capsys.readouterr().err
    assert result["loss"] == pytest.approx(expected["loss"], rel=1e-3)
