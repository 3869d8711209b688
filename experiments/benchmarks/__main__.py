"""Run the benchmarks on this platform, and print Markdown tables.

    python -m experiments.benchmarks [SECTION ...] [--data DIR]

The reference implementations are in the `peers` dependency group, and docs/speed.md has the results.
DIR contains the directories `bccd` and `coco2017`. The machine must be otherwise idle.
"""

import argparse
import importlib
import os
import platform
import subprocess
import sys

MODULE_BY_SECTION = {
    "simota": "assignment",
    "ota": "assignment",
    "sizes": "sizes",
    "task_aligned": "tiles",
    "max_iou": "tiles",
    "matching": "assignment",
    "groups": "two_stage",
    "gradient": "assignment",
    "mmdetection": "mmdetection",
    "transport": "transport",
    "pytorch": "pytorch",
    "assigners": "steps",
    "yolox": "steps",
    "fcos": "steps",
    "detr": "steps",
    "rf_detr": "two_stage",
    "d_fine": "two_stage",
    "onnx": "deployment",
    "video": "deployment",
    "h100": "compiler_estimates",
    "busy": "runs",
    "precision": "runs",
    "loader": "data",
    "files": "data",
    "tfds": "tfds",
    "commands": "commands",
    "functions": "functions",
    "growth": "growth",
    "stress": "growth",
}
"""The module that defines `benchmark_<section>`, for each section."""
SECTIONS_WITH_DATA = "yolox", "busy", "precision", "loader", "commands"
OPTIONAL_SECTIONS = "h100", "precision"
"""These run only when named: one needs JAX's CUDA plugin, and the other is meant for an accelerator."""


def run_section(section: str) -> None:
    """Run one section in this process."""
    import jax

    import ota_jax as oj

    oj.tune_process()  # Its allocator settings also speed up the reference implementations.
    jax.config.update("jax_enable_compilation_cache", False)
    device_kind = jax.devices()[0].device_kind
    print(f"\n## {section}: {device_kind}, {os.cpu_count()} {platform.machine()} cores", flush=True)
    module = importlib.import_module(f"experiments.benchmarks.{MODULE_BY_SECTION[section]}")
    getattr(module, f"benchmark_{section}")()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "sections",
        nargs="*",
        choices=list(MODULE_BY_SECTION),
        help=f"default: all but {' and '.join(OPTIONAL_SECTIONS)}",
    )
    parser.add_argument("--data", default=os.environ.get("OTA_JAX_DATA"))
    arguments = parser.parse_args()
    sections = arguments.sections or [
        name for name in MODULE_BY_SECTION if name not in OPTIONAL_SECTIONS
    ]
    if not arguments.data and set(SECTIONS_WITH_DATA) & set(sections):
        parser.error(f"the sections {', '.join(SECTIONS_WITH_DATA)} require --data")
    os.environ["OTA_JAX_DATA"] = arguments.data or ""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    if len(sections) == 1:
        run_section(sections[0])
        return
    # One process per section, so that no section warms another's caches.
    failed_sections = [
        section
        for section in sections
        if subprocess.call([sys.executable, "-m", "experiments.benchmarks", section])
    ]
    if failed_sections:
        sys.exit(f"These sections failed: {', '.join(failed_sections)}.")


if __name__ == "__main__":
    main()
