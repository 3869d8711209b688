"""Interactive latency: each command's first and second run, and assigner calls without `jit`."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import jax

import ota_jax as oj
from experiments.benchmarks import scenes
from experiments.benchmarks.timing import print_row, time_call


def _time_command(*arguments: object, until: Path | None = None) -> float:
    """Return the seconds until the command exits, or until the file `until` is non-empty."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "ota_jax.cli.main", *map(str, arguments)]
    process = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    while until and process.poll() is None and not (until.exists() and until.stat().st_size):
        time.sleep(0.02)
    file_time = time.perf_counter()
    _, stderr = process.communicate()
    if process.returncode:
        raise RuntimeError(stderr)
    return (file_time if until else time.perf_counter()) - start_time


def benchmark_commands() -> None:
    """Time each command with a cold and a warm compilation cache."""
    data = Path(os.environ["OTA_JAX_DATA"], "bccd")
    with tempfile.TemporaryDirectory() as root:
        directory = Path(root)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory / "cache")
        image_directory = directory / "images"
        image_directory.mkdir()
        image_paths = itertools.cycle(sorted(data.resolve().glob("JPEGImages/*")))
        for index, image_path in enumerate(itertools.islice(image_paths, 1000)):
            (image_directory / f"{index}.jpg").symlink_to(image_path)
        run_directory = directory / "train0"
        commands = {
            "`--help`": ["--help"],
            "`train yolox-mini`, to its first step": [
                "train",
                "yolox-mini",
                "--data",
                data,
                "--steps",
                2,
            ],
            "`predict`, 1 image": ["predict", run_directory, image_directory / "0.jpg"],
            "`predict`, 1,000 images with pictures": ["predict", run_directory, image_directory],
            "`eval`, 87 images": ["eval", run_directory, "--data", data],
            "`inspect`, 364 images": ["inspect", data],
            "`export`": ["export", run_directory],
        }
        print("\n| | first run, s | second run, s |\n|---|--:|--:|")
        for title, arguments in commands.items():
            cells = []
            for run_index in range(2):
                output_directory = directory / f"{arguments[0]}{run_index}"
                log_path = output_directory / "metrics.jsonl" if arguments[0] == "train" else None
                seconds = _time_command(*arguments, "--out", output_directory, until=log_path)
                cells.append(f"{seconds:.2f}")
            print_row(title, *cells)
    _benchmark_eager_assigners()


def _benchmark_eager_assigners() -> None:
    import ott  # noqa: F401  (imports are not timed)

    size = (512, 768)
    scene = scenes.make_dense_scene(size, object_count=9)
    targets = oj.Targets.pad(scene.targets.boxes, scene.targets.labels, slots=32, image_size=size)
    scene = scene._replace(targets=targets)
    print("\n| One image, 9 objects in 32 slots | first call, s | ms | ms under `jit` |")
    print("|---|--:|--:|--:|")
    for name, assigner in oj.ASSIGNERS.items():
        eager = time_call(name, partial(assigner, *scene), min_seconds=0.2)
        jitted = time_call(name, partial(jax.jit(assigner.__call__), *scene), min_seconds=0.2)
        print_row(
            f"`{name}`",
            f"{eager.first_call_seconds:.2f}",
            f"{eager.seconds * 1e3:.2f}",
            f"{jitted.seconds * 1e3:.2f}",
        )
