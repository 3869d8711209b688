"""Process-wide settings. The commands apply them, and a user's program can too."""

import ctypes
import gc
import os
import platform
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from glibc's malloc.h


def get_cache_directory() -> Path:
    """Return the user's cache directory for this package."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ota_jax"


def tune_process() -> None:
    """Enable the persistent compilation cache, and tune the allocator. Call it before using JAX.

    The cache is `~/.cache/ota_jax`, unless `JAX_COMPILATION_CACHE_DIR` or `XDG_CACHE_HOME` is set.
    Calls on a CPU become synchronous.
    """
    if platform.libc_ver()[0] == "glibc":
        # XLA's CPU back end allocates its scratch space on each call. If that memory is returned to
        # the system between calls, page faults make a training step about 50 % slower.
        for option, value in (_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1):
            ctypes.CDLL(None).mallopt(option, value)

    # Imports and tracing create millions of long-lived objects, so frequent collection is wasted.
    gc.set_threshold(100_000)

    import jax

    # glibc keeps large blocks only for the main thread, so CPU programs must start there. One arena
    # for all threads would keep them too, but its lock makes compilation 25 % slower.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    directory = jax.config.jax_compilation_cache_dir or str(get_cache_directory())
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
