"""Stop all hosts at the same step when any of them receives a signal."""

import contextlib
import signal
import threading
from collections.abc import Callable, Generator

import jax
from jax.experimental import multihost_utils


@contextlib.contextmanager
def handle_preemption() -> Generator[Callable[[int], bool]]:
    """Yield a predicate of the step, which becomes true after SIGTERM or, on one host, Ctrl-C."""
    if jax.distributed.is_initialized():
        yield multihost_utils.reached_preemption_sync_point
        return
    stop_requested = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGTERM, signal.SIGINT) if in_main_thread else ()
    previous_handlers = {
        signal_number: signal.getsignal(signal_number) for signal_number in signals
    }

    def restore_handlers() -> None:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)

    def on_signal(*_: object) -> None:
        stop_requested.set()
        restore_handlers()  # A second signal then terminates the process immediately.

    for signal_number in signals:
        signal.signal(signal_number, on_signal)
    try:
        yield lambda _step: stop_requested.is_set()
    finally:
        restore_handlers()
