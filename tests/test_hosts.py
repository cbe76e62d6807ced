import os
import subprocess
import sys

from tests.small_runs import finish, free_port

EXCHANGE = """
import sys, jax, numpy as np
from jaxstream import runtime, sharding
from jaxstream.config import Cluster

runtime.start(Cluster(coordinator=sys.argv[1], processes=2, process_id=sys.argv[2]))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
mesh = sharding.make_mesh(sharding.MeshShape(4, 1, 1), jax.devices())
wanted = [np.full((64, 8 + 5 * number), number, np.float32) for number in range(24)]
spread = [jax.make_array_from_callback(x.shape, sharding.by_rows(mesh), x.__getitem__) for x in wanted]
gather = jax.jit(lambda xs: [x + 0 * (x @ x.T).sum() for x in xs], out_shardings=sharding.replicated(mesh))
for _ in range(10):
    np.testing.assert_equal(jax.device_get(gather(spread)), wanted)
"""


def test_cpu_hosts_exchange_the_same_on_a_second_start(tmp_path):
    """With JAX 0.12.1 they wait for ever if one takes the program from the compile cache."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    for _ in range(2):
        command = [sys.executable, "-c", EXCHANGE, f"127.0.0.1:{free_port()}"]
        assert finish(*(subprocess.Popen([*command, number], env=environment) for number in "01")) == [0, 0]
