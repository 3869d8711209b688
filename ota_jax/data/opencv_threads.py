"""Scoped control of OpenCV's thread pool, which is global to the process."""

import contextlib
import threading
from collections.abc import Generator

import cv2

# Reentrant, because garbage collection can close a generator that holds a scope at any time.
_lock = threading.RLock()
_scope_count = 0
_original_thread_count = 0


@contextlib.contextmanager
def disable_opencv_threads() -> Generator[None]:
    """Run OpenCV single-threaded, for code that already processes one image per thread.

    Scopes may overlap and end in any order, as those of generators do. The last one to end
    restores the thread count.
    """
    global _scope_count, _original_thread_count
    with _lock:
        _scope_count += 1
        if _scope_count == 1:
            _original_thread_count = cv2.getNumThreads()
            cv2.setNumThreads(0)
    try:
        yield
    finally:
        with _lock:
            _scope_count -= 1
            if _scope_count == 0:
                cv2.setNumThreads(_original_thread_count)
