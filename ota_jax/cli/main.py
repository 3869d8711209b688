"""Parse the command line, and report input errors in one line. JAX is imported only after parsing."""

import importlib
import os
import sys
import threading
from collections.abc import Sequence

from ota_jax.cli.arguments import build_parser
from ota_jax.core.plugins import import_plugin
from ota_jax.errors import InputError, TrainingInterrupted
from ota_jax.runtime.process import tune_process

EXIT_TEMPORARY_FAILURE = 75
"""EX_TEMPFAIL of sysexits.h, on which a scheduler can requeue the job."""
FAILURE_EXIT_TIMEOUT_SECONDS = 10


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `ota-jax`, and return its exit status."""
    try:
        options = build_parser().parse_args(arguments)
        tune_process()
        for module_name in options.plugin:
            import_plugin(module_name)
        importlib.import_module(f"ota_jax.cli.{options.command}").run(options)
    except KeyboardInterrupt:
        return _limit_shutdown_time(130)
    except Exception as error:
        from ota_jax.runtime.console import log_message
        from ota_jax.runtime.storage import is_storage_error

        if not (isinstance(error, InputError | TrainingInterrupted) or is_storage_error(error)):
            _limit_shutdown_time(1)
            raise
        log_message(f"ota-jax: {error}")
        if isinstance(error, TrainingInterrupted):
            return EXIT_TEMPORARY_FAILURE
        return _limit_shutdown_time(2 if isinstance(error, InputError) else 1)
    return 0


def _limit_shutdown_time(status: int) -> int:
    """Return `status`, and make sure that a failed host of a multi-host job exits with it.

    At exit, JAX waits five minutes for the other hosts, which may be blocked in a collective.
    """
    jax = sys.modules.get("jax")
    if jax is not None and jax.distributed.is_initialized():
        timer = threading.Timer(FAILURE_EXIT_TIMEOUT_SECONDS, os._exit, [status])
        timer.daemon = True
        timer.start()
    return status


if __name__ == "__main__":
    sys.exit(main())
