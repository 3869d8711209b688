"""`ota-jax eval`."""

from argparse import Namespace

import jax

from ota_jax.cli.common import load_model_from_arguments, open_output_directory
from ota_jax.data.sources import is_annotation_file, open_dataset
from ota_jax.evaluation import results_file
from ota_jax.evaluation.evaluator import Evaluation, evaluate
from ota_jax.inference.model import validate_limit
from ota_jax.reports.evaluation import write_evaluation_report
from ota_jax.reports.pages import REPORT_FILES
from ota_jax.runtime.console import create_progress_bar
from ota_jax.training.cluster import initialize_distributed
from ota_jax.training.distributed import is_primary_process, run_on_primary


def run(arguments: Namespace) -> None:
    validate_limit(arguments.max_detections)
    initialize_distributed(arguments.coordinator, arguments.hosts, arguments.host)
    with open_output_directory(arguments) as output:
        model = load_model_from_arguments(arguments)
        dataset = open_dataset(arguments.data, arguments.split, panoptic=model.detector.panoptic)
        run_on_primary(lambda: output.reserve(["detections.json", *REPORT_FILES]))
        with create_progress_bar() as bar:
            task = bar.add_task("detecting", total=-(-len(dataset) // jax.process_count()))
            evaluation = evaluate(
                model,
                dataset,
                limit=arguments.max_detections,
                include_training_images=bool(arguments.split) or is_annotation_file(arguments.data),
                advance=lambda: bar.advance(task),
            )
        if is_primary_process():
            results_file.write_entries(output.path / "detections.json", _build_entries(evaluation))
            scored = evaluation.boxes.dataset
            names = [record.image_info.name for record in scored.records]
            extra = {} if scored is dataset else {"scored_images": names}
            write_evaluation_report(
                evaluation, f"{arguments.weights} on {scored.name}", output.path, extra
            )
            print(f"The report is {output.path / 'report.html'}.")


def _build_entries(evaluation: Evaluation) -> list[results_file.Entry]:
    dataset = evaluation.boxes.dataset
    names = [record.image_info.name for record in dataset.records]
    ids = results_file.make_ids_unique([record.image_info.id for record in dataset.records], names)
    return [
        entry
        for image_id, name, detections in zip(ids, names, evaluation.boxes.detections, strict=True)
        for entry in results_file.build_entries(image_id, name, detections, dataset.classes)
    ]
