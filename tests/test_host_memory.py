import platform
import subprocess
import sys

import pytest

FAULTS = """
import resource, jax, jax.numpy as jnp, psutil
from jaxstream import runtime

runtime.dispatch_on_the_calling_thread()
x = jnp.ones((4096, 8))
step = jax.jit(lambda x: jax.lax.fori_loop(0, 2, lambda _, y: jnp.sin(y), x @ x.T).sum()).lower(x).compile()
size = step.memory_analysis().temp_size_in_bytes
assert size >= 2**26

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(5):
        step(x).block_until_ready()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

faults()
fresh, resident = faults(), psutil.Process().memory_info().rss
with runtime.reusing_host_memory(size):
    faults()
    print(fresh, faults())
assert psutil.Process().memory_info().rss < resident + size / 2
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_step_reuses_its_pages_and_gives_them_back_at_the_end():
    fresh, kept = map(int, subprocess.check_output([sys.executable, "-c", FAULTS], text=True).split())
    assert kept < fresh / 4
