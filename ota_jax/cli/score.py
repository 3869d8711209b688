"""`ota-jax score`."""

from argparse import Namespace
from typing import Any

from etils import epath

from ota_jax.cli.common import open_output_directory
from ota_jax.data.dataset import Dataset, report_issues
from ota_jax.data.formats.coco import decode_json, read_json_bytes
from ota_jax.data.lookup import get_listed_mask
from ota_jax.data.sources import open_dataset
from ota_jax.errors import require
from ota_jax.evaluation.average_precision import BoxMetrics
from ota_jax.evaluation.evaluator import Evaluation
from ota_jax.evaluation.results_file import read_detections
from ota_jax.reports.evaluation import write_evaluation_report
from ota_jax.reports.pages import REPORT_FILES
from ota_jax.runtime.console import log_message
from ota_jax.runtime.outputs import OutputDirectory
from ota_jax.runtime.storage import parse_path


def run(arguments: Namespace) -> None:
    path = parse_path(arguments.detections)
    require(path.exists(), f"{path} does not exist.")
    require(not path.is_dir(), f"{path} is a directory. Give the JSON file of the detections.")
    with open_output_directory(arguments) as output:
        dataset = open_dataset(arguments.data, arguments.split, pixels=False)
        report_issues(dataset.issues)
        dataset = _select_evaluated_images(path, dataset)
        scores = BoxMetrics(dataset, read_detections(path, dataset), arguments.max_detections)
        output.reserve(REPORT_FILES)
        write_evaluation_report(Evaluation(scores), f"{path} on {dataset.name}", output.path)
    print(f"The report is {output.path / 'report.html'}.")


def _select_evaluated_images(path: epath.Path, dataset: Dataset) -> Dataset:
    """If `eval` wrote the detections and left out training images, leave out the same ones."""
    evaluation = OutputDirectory(path.parent, "eval")
    if not (evaluation.is_unchanged(path.name) and evaluation.is_unchanged("result.json")):
        return dataset
    result_path = path.parent / "result.json"
    names = decode_json(read_json_bytes(result_path), dict[str, Any], result_path).get(
        "scored_images"
    )
    if names is None:
        return dataset
    log_message(
        f"Scoring the {len(names):,} images that {result_path} lists. The model trained on the others."
    )
    source = dataset.parent or dataset
    return source.select(get_listed_mask(source, names)).validate(pixels=False)
