import pytest

import ota_jax as oj
from ota_jax.runtime import console, storage
from tests.processes import wait_until


def test_url_is_not_turned_into_a_local_path(monkeypatch):
    monkeypatch.setattr("fsspec.filesystem", lambda *_, **__: pytest.fail("A client was created."))
    assert str(storage.make_absolute(storage.parse_path("gs://bucket/run/"))) == "gs://bucket/run"


@pytest.mark.parametrize("source", ["s3://bucket/run", "https://host/a", "gs:/bucket", "gs://", ""])
def test_unsupported_url_is_refused(source):
    with pytest.raises(oj.InputError):
        storage.parse_path(source)


def test_home_directory_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    storage.write_json(storage.parse_path("~/a/b.json"), [1])
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["b.json"]


def test_piped_progress_prints_plain_lines(monkeypatch):
    lines = []
    monkeypatch.setattr(console, "PROGRESS_LINE_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(console, "log_message", lines.append)
    with console.create_progress_bar() as bar:
        bar.add_task("detecting", total=8, completed=3)
        wait_until(lambda: len(lines) > 1, timeout=10)
    assert lines[0].startswith("detecting: 3/8, 0:00:0")
