"""The process-wide settings, in a process of their own."""

import platform
import subprocess
import sys

import pytest

COUNT_PAGE_FAULTS = """
import resource
import ota_jax as oj
oj.tune_process()
import jax

@jax.jit
def use_scratch_space(x):
    return jax.lax.optimization_barrier(x[:, None] * x)[::64].sum()

x = jax.numpy.ones(6000)
for _ in range(4):
    previous_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    use_scratch_space(x).block_until_ready()
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - previous_count)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The settings are glibc's")
def test_a_repeated_call_reuses_its_scratch_space():
    """The 144 MB would take 35,000 page faults."""
    assert int(subprocess.check_output([sys.executable, "-c", COUNT_PAGE_FAULTS])) < 3500
