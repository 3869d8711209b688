"""`ota-jax inspect`."""

from argparse import Namespace

from ota_jax.cli.common import open_output_directory
from ota_jax.data.sources import find_splits, read_split
from ota_jax.reports.inspection import write_inspection_report
from ota_jax.reports.pages import REPORT_FILES


def run(arguments: Namespace) -> None:
    with open_output_directory(arguments) as output:
        readers = find_splits(arguments.path, panoptic=arguments.panoptic)
        names = [arguments.split] if arguments.split else readers
        splits = {name: read_split(readers, name) for name in names}
        output.reserve(REPORT_FILES)
        write_inspection_report(splits, arguments.path, output.path, arguments.image_size)
    print(
        f"The report is {output.path / 'report.html'}. result.json beside it has the lists in full."
    )
