"""`ota-jax selftest`."""

from argparse import Namespace

from ota_jax.reports.selftest import run_selftest
from ota_jax.runtime.storage import make_absolute, parse_path
from ota_jax.training.cluster import initialize_distributed
from ota_jax.training.distributed import is_primary_process


def run(arguments: Namespace) -> None:
    output_directory = make_absolute(parse_path(arguments.out))
    initialize_distributed(arguments.coordinator, arguments.hosts, arguments.host)
    if failures := run_selftest(output_directory):
        name, cause = next(iter(failures.items()))
        raise SystemExit(
            f"ota-jax: {len(failures)} check(s) failed. The first is {name}, on {cause}."
        )
    if is_primary_process():
        print("All checks passed.")
