"""Prefetch a loader's batches in threads or worker processes."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator
from multiprocessing import resource_tracker
from typing import Any

import cv2

from ota_jax.data.opencv_threads import disable_opencv_threads

STOP_SIGNALS = signal.SIGTERM, signal.SIGINT


def prefetch[T](read: Callable[[int], T], start: int, stop: int, worker_count: int) -> Generator[T]:
    """Yield `read(step)` for each step in order, with OpenCV single-threaded until the generator ends.

    Args:
        read: The function to prefetch. It must be picklable if `worker_count` is positive.
        start: The first step.
        stop: The exclusive last step.
        worker_count: The number of worker processes, or 0 to use threads.
    """
    import grain

    thread_count = 1 if worker_count else min(os.cpu_count() or 1, 16)
    options = grain.ReadOptions(thread_count, prefetch_buffer_size=thread_count + 2)
    dataset = grain.MapDataset.range(start, stop).map(read).to_iter_dataset(options)
    if worker_count:
        worker_options = grain.MultiprocessingOptions(worker_count)
        dataset = dataset.mp_prefetch(worker_options, worker_init_fn=_initialize_worker)
    with contextlib.ExitStack() as stack:
        stack.enter_context(disable_opencv_threads())
        with _block_stop_signals() if worker_count else contextlib.nullcontext():
            iterator: Any = stack.enter_context(contextlib.closing(iter(dataset)))
            first_batch = next(iterator)  # This starts the workers.
        yield first_batch
        yield from iterator


@contextlib.contextmanager
def _block_stop_signals() -> Generator[None]:
    """Block `STOP_SIGNALS` in the threads and processes that start in this scope.

    A scheduler signals the whole process group, but training needs batches until it has saved.
    Unlike a handler, an inherited signal mask also covers the seconds that a worker takes to start.
    """
    resource_tracker.ensure_running()  # Starting it later would unblock the signals.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_worker(_worker_index: int, _worker_count: int) -> None:
    cv2.setNumThreads(0)  # The process only loads batches, so there is nothing to restore.
    _exit_with_parent()


def _exit_with_parent() -> None:
    """Terminate this worker when the training process is killed."""

    def wait_and_exit() -> None:
        parent: Any = multiprocessing.parent_process()
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()
