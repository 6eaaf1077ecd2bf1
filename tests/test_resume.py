"""A sweep's folder, through interrupts, kills, several devices and several processes."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxctrl as jc
from jaxctrl.experiments.sweeps.folder import Folder

GRID = {"x": np.arange(10.0)}


def scaled(factors):
    inner = jax.jit(lambda x: x * factors)
    return lambda x: {"y": inner(x).astype(jnp.bfloat16)}


def sweep(folder, fn=None, grid=GRID, chunk_size=3):
    fn = fn or scaled(np.ones(2))
    results = jc.sweep(fn, grid, folder=folder, chunk_size=chunk_size, progress=False)
    assert results.y.dtype == jnp.bfloat16
    return results.astype(float)


def contents(folder):
    return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.iterdir()}


def runs_stored(folder):
    return sum(len(np.load(path)["ok"]) for path in folder.glob("*.npz"))


def test_an_interrupted_sweep_resumes_with_other_chunks(tmp_path, monkeypatch):
    write = Folder.write

    def interrupted(self, chunk, outputs):
        if chunk.runs.start == 3:
            raise KeyboardInterrupt
        write(self, chunk, outputs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Folder, "write", interrupted)
        sweep(tmp_path)
    before = contents(tmp_path)
    assert 3 <= runs_stored(tmp_path) <= 7
    assert sweep(tmp_path, chunk_size=2).identical(sweep(None))
    assert runs_stored(tmp_path) == 10 and before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": {"x": np.arange(10.0)[::-1]}}, "values have changed"),
        ({"grid": {"x": np.arange(11.0)}}, "values have changed"),
        ({"fn": scaled(np.array([1, 1 + 1e-6]))}, "the function, the data"),
        ({"fn": lambda x: scaled(np.ones(2))(x + 1)}, "the function, the data"),
        ({"fn": lambda x: {"z": scaled(np.ones(2))(x)["y"]}}, "the function, the data"),
    ],
)
def test_a_different_sweep_is_refused_and_the_folder_is_left_alone(tmp_path, change, message):
    sweep(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(jc.InputError, match=message):
        sweep(tmp_path, **change)
    assert contents(tmp_path) == before


def test_results_of_a_python_callback_are_reused_only_with_a_warning(tmp_path):
    def printing(x):
        jax.debug.callback(lambda _: None, x)
        return scaled(np.ones(2))(x)

    def calling(x):
        return scaled(np.ones(2))(jax.pure_callback(np.sin, x, x, vmap_method="expand_dims"))

    for fn, folder in (printing, "quiet"), (printing, "quiet"), (calling, "opaque"):
        with warnings.catch_warnings(action="error"):
            first = sweep(tmp_path / folder, fn)
    with pytest.warns(UserWarning, match="Python callback"):
        assert sweep(tmp_path / "opaque", calling).identical(first)


def test_damaged_and_stray_files_do_not_reach_the_results(tmp_path):
    own, other = tmp_path / "own [1]", tmp_path / "other"
    whole = sweep(own)
    sweep(other, scaled(np.zeros(2)))
    first, second, *_ = sorted(own.glob("*.npz"))
    first.write_bytes(first.read_bytes()[:-30])
    second.rename(f"{second}.0.partial")
    for path in other.glob("*.npz"):
        shutil.copy(path, own)
    with pytest.warns(UserWarning, match="computed again"):
        assert sweep(own).identical(whole)
    assert not list(own.glob("*.partial"))
    (own / "sweep.json").write_text("[]")
    with pytest.raises(jc.InputError, match="not jaxctrl's"):
        sweep(own)


def run_together(*commands):
    """The exit status of each process, and how many runs it computed."""
    options = {"cwd": Path(__file__).parents[1], "env": os.environ | {"JAX_PLATFORMS": "cpu"}}
    starts = [[sys.executable, "-m", "tests.sweeper", *map(str, each)] for each in commands]
    children = [subprocess.Popen(each, stdout=subprocess.PIPE, **options) for each in starts]
    try:
        outputs = [child.communicate(timeout=240)[0].split() or [0] for child in children]
        return [child.returncode for child in children], [int(words[-1]) for words in outputs]
    finally:
        for child in children:
            child.kill()


@pytest.mark.skipif(os.name != "posix", reason="it sends SIGKILL")
def test_a_killed_sweep_resumes_on_three_devices_or_in_two_processes(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    assert run_together(["kill", first])[0] == [-signal.SIGKILL]
    left = 50 - runs_stored(shutil.copytree(first, second))
    assert 30 <= left < 50
    assert run_together(["devices", first]) == ([0], [left])

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    statuses, counts = run_together(*(["host", second, port, rank] for rank in range(2)))
    assert statuses == [0, 0] and sum(counts) == left and min(counts) > left / 3


def test_another_random_generator_makes_another_sweep(tmp_path):
    def draw(x):
        return {"y": jax.random.bits(jax.random.key(x), (2,)).astype(jnp.bfloat16)}

    sweep(tmp_path, draw, grid := {"x": [0]})
    with jax.threefry_partitionable(False):
        assert (sweep(None, draw, grid).y[0] == np.float64(draw(0)["y"])).all()
        with pytest.raises(jc.InputError, match="a setting of JAX"):
            sweep(tmp_path, draw, grid)
