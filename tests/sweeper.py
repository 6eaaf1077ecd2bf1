"""Sweeps that tests run in processes of their own: `python -m tests.sweeper MODE FOLDER ...`."""

import functools
import os
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib._jax
import numpy as np

import jaxctrl as jc

GRID = {"size": [2, 3], "seed": range(25)}
TABLE = np.arange(3.0)
computed = []


def note(seeds):
    computed.extend(np.ravel(seeds).tolist())
    if sys.argv[1] == "kill" and len(computed) > 20:
        os.kill(os.getpid(), signal.SIGKILL)
    return seeds


def run(size, seed):
    seed = jax.pure_callback(note, seed, seed, vmap_method="expand_dims")
    return {"y": jax.nn.relu(jnp.sin(seed + TABLE[:size]))}


def expected():
    y = np.maximum(np.sin(np.arange(25)[:, None] + TABLE), 0)
    return np.stack([y * [1, 1, np.nan], y])


def join(port, rank):
    """Everything listens on the loopback interface alone, the CPUs' collectives too."""
    collectives = jaxlib._jax.make_gloo_tcp_collectives
    jaxlib._jax.make_gloo_tcp_collectives = functools.partial(collectives, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )


def invert_on_every_core():
    """Batched LAPACK calls from as many threads as there are cores would hang JAX 0.10."""

    def fn(shift):
        def step(_, matrix):
            return matrix + 1e-3 * jnp.linalg.inv(matrix)

        return {"y": jax.lax.fori_loop(0, 10, step, (2 + shift) * jnp.eye(8))[0, 0]}

    assert jc.sweep(fn, {"shift": np.zeros(2**15)}, chunk_size=2**12, progress=False).ok.all()


def main(mode, folder, *address):
    if mode == "host":
        join(*map(int, address))
    if mode == "devices":
        jax.config.update("jax_num_cpu_devices", 3)
    results = jc.sweep(run, GRID, folder=Path(folder), chunk_size=1, progress=False)
    np.testing.assert_allclose(results.y, expected(), atol=1e-6)
    print(len(computed))
    if mode == "devices":
        invert_on_every_core()
    if mode == "host":
        np.testing.assert_array_equal(jc.sweep(run, GRID, progress=False).y, results.y)
        with np.testing.assert_raises_regex(jc.InputError, "disagree"):
            jc.sweep(run, GRID | {"seed": [jax.process_index()]}, progress=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
