"""Sweeps of small functions, held against plain loops over the same values."""

import itertools
import math
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxctrl as jc
from jaxctrl.base.threads import cores
from jaxctrl.experiments.sweeps import chunks
from tests.reference import integrator, wave


def sweep(fn, grid, **options):
    return jc.sweep(fn, grid, progress=False, **options)


def looped(fn, grid, name="y"):
    points = itertools.product(*grid.values())
    values = np.array([fn(**dict(zip(grid, point, strict=True)))[name] for point in points])
    return values.reshape(*map(len, grid.values()), *values.shape[1:])


def draw(seed, scale):
    return {"y": scale * jax.random.normal(jax.random.key(seed), (2,))}


def test_results_are_labelled_and_do_not_depend_on_the_chunks(capsys):
    grid = {"seed": range(3, 10), "scale": [0.1, 2.0, 0.3]}
    results = jc.sweep(draw, grid)
    assert "21/21" in capsys.readouterr().err
    assert results.y.dims == ("seed", "scale", "y_dim_0") and results.ok.all()
    np.testing.assert_allclose(results.y.sel(seed=4, scale=0.3), draw(4, 0.3)["y"], rtol=1e-6)
    for size in 1, 8:
        np.testing.assert_allclose(sweep(draw, grid, chunk_size=size).y, looped(draw, grid), 1e-6)


def test_a_seed_is_batched_and_a_size_compiles_for_each_value(compilations):
    def fn(size, seed):
        return {"y": jnp.arange(size).sum() + seed.astype(int), "each": jnp.ones(size, int)}

    results = sweep(fn, {"size": [3, 2], "seed": range(1000)})
    assert len(compilations) == 2 and results.y.dtype == np.int32
    np.testing.assert_array_equal(results.y, np.array([[3], [1]]) + np.arange(1000))
    np.testing.assert_array_equal(results.each[:, 0], [[1, 1, 1], [1, 1, np.nan]])
    assert results.ok.all()


def test_only_a_changed_computation_compiles_again(compilations):
    offset = np.zeros(2)
    sweep(lambda x: {"y": x + offset}, {"x": [1.0, 2.0]})
    compilations.clear()
    sweep(lambda x: {"y": x + offset}, {"x": [3.0, 4.0]})
    assert not compilations
    offset[0] = 10
    assert jnp.asarray(offset)[0] == 10
    assert sweep(lambda x: {"y": x + offset}, {"x": [3.0, 4.0]}).y[0, 0] == 13


def test_callbacks_are_not_taken_for_each_other():
    for f in np.sin, np.cos:
        fn = lambda x, f=f: {"y": jax.pure_callback(f, x, x, vmap_method="expand_dims")}  # noqa: E731
        np.testing.assert_allclose(sweep(fn, {"x": [1.0]}).y, [f(1)], rtol=1e-6)


@pytest.mark.parametrize(
    ("formula", "values"),
    [
        (lambda k: 1.0 * 10**-k, [1, 3]),
        (lambda k: 1.0 * 2**k, [3, 40]),
        (lambda k: k * 100_000 / 7, [1, 100_000]),
        (lambda k: (k - 2**31) / 2, [1, 2**32 - 1]),
        (lambda k: k / 2, [1, 2**70]),
        (lambda x: x * 1e30 * 1e30, [1e-60, 2e-60]),
        (lambda k: len(str(k)), [1, 100]),
        (lambda k: k if isinstance(k, int) else 0, [1, 2]),
        (math.sqrt, [4.0, 9.0]),
        (lambda k: {1: 5.0, 2: 7.0}[k], [1, 2]),
    ],
)
def test_numbers_mean_what_they_do_in_python(formula, values):
    results = sweep(lambda k: {"y": formula(k)}, {"k": values})
    np.testing.assert_allclose(results.y, [formula(value) for value in values], rtol=1e-6)


def test_large_seeds_are_kept_or_refused():
    grid = {"seed": [0, 2**32 - 1], "scale": [1.0]}
    np.testing.assert_allclose(sweep(draw, grid).y, looped(draw, grid), rtol=1e-6)
    grid["seed"] = [0, 2**32]
    with pytest.raises(jc.InputError, match="keeps only 32 bits"):
        sweep(draw, grid)
    with jax.enable_x64():
        np.testing.assert_allclose(sweep(draw, grid).y, looped(draw, grid), rtol=1e-12)


def test_python_numbers_adopt_the_precision_of_the_data(x64):
    results = sweep(lambda a, b: {"a_": a * jnp.float32(1), "b_": b}, {"a": [0.1], "b": np.ones(1)})
    assert (results.a_.dtype, results.b_.dtype) == (np.float32, np.float64)


@pytest.mark.parametrize(
    ("values", "use", "labels"),
    [
        (lambda: jax.random.split(jax.random.key(0)), jax.random.uniform, [0, 1]),
        (lambda: [jax.random.key(4), jax.random.key(5)], jax.random.uniform, [0, 1]),
        (lambda: np.arange(6.0).reshape(2, 3), jnp.sum, [0, 1]),
        (lambda: [np.ones(2), np.ones(3), np.zeros(2)], jnp.sum, [0, 1, 2]),
        (lambda: pd.Series([2.0, 3.0], index=[7, 8]), jnp.exp, [2, 3]),
        (lambda: np.array([0.5, 1.5], object), jnp.exp, [0.5, 1.5]),
        (lambda: ["ab", "c"], len, ["ab", "c"]),
        (lambda: [True, False], lambda flag: 2 if flag is True else 3, [True, False]),
        (lambda: [None, 2, 0.5], lambda x: -1 if x is None else x, [None, 2, 0.5]),
        (lambda: [None, "auto", 0.5], lambda x: len(str(x)), ["None", "auto", "0.5"]),
        (lambda: [jnp.sin, jnp.cos], lambda f: f(1.0), ["sin", "cos"]),
        (
            lambda: [(1, 2.0), (3, 4.0)],
            lambda x: x[1] * jnp.ones(x[0]).sum(),
            ["(1, 2.0)", "(3, 4.0)"],
        ),
        (lambda: {"$a": {"x": 1.0}, "b": {"x": 2.0}}, lambda d: d["x"], ["$a", "b"]),
    ],
)
def test_kinds_of_axis(values, use, labels):
    values = values()
    results = sweep(lambda x: {"y": use(x)}, {"x": values})
    given = values.values() if isinstance(values, dict) else values
    np.testing.assert_allclose(results.y, [use(value) for value in given], rtol=1e-6)
    assert results.x.values.tolist() == labels


def test_systems_memories_and_step_sizes_with_runs_that_fail():
    system, cost = integrator()
    w = wave(60)

    def fn(plant, memory, step):
        gpc = jc.GPC(system, cost, memory=memory, optimizer=optax.sgd(step))
        return {"y": jc.rollout(plant, gpc, cost, w).total_cost}

    plants = {"true": system, "wild": jc.LinearSystem(1e3 * system.A, system.B)}
    results = sweep(fn, {"plant": plants, "memory": [2], "step": [1e-4, 1e3]})
    assert results.ok.values.ravel().tolist() == [True, False, False, False]
    np.testing.assert_allclose(results.y[0, 0, 0], fn(system, 2, 1e-4)["y"], rtol=1e-5)
    assert np.isnan(results.y.values.ravel()[1:]).all()


def test_a_run_that_fails_while_it_is_traced_is_marked():
    def fn(name, x):
        if name == "bad":
            raise jc.StabilityError("no gain holds it")
        return {"y": x, "ok": x < 2}

    with pytest.warns(UserWarning, match="name='bad'.*no gain"):
        results = sweep(fn, {"x": [1.0, 2.0], "name": ["bad", "good"]})
    np.testing.assert_array_equal(results.y, [[np.nan, 1], [np.nan, 2]])
    np.testing.assert_array_equal(results.ok, [[False, True], [False, False]])
    with pytest.raises(jc.StabilityError):
        sweep(fn, {"x": [1.0], "name": ["bad"]})


def test_a_mistake_is_raised_as_itself_with_its_place():
    with pytest.raises(ZeroDivisionError) as caught:
        sweep(lambda n, seed: {"y": jnp.ones(6 // n)}, {"n": [2, 0], "seed": range(10**5)})
    assert "n=0, seed=0" in str(caught.value.__notes__) and caught.value.__context__ is None


def test_many_programs_get_a_warning_that_names_the_cause():
    with pytest.warns(UserWarning, match="40 programs.*'x' .Concretization"):
        sweep(lambda x: {"y": math.floor(float(x))}, {"x": np.linspace(0, 0.9, 40)})


@pytest.mark.parametrize(
    ("fn", "grid", "message"),
    [
        (draw, {"seed": range(10**12), "scale": [1.0]}, "1,000,000,000,000 runs"),
        (lambda x: {"y": jnp.zeros(10**8)}, {"x": range(10**6)}, "400,000.0 GB"),
        (lambda x: {"y": x}, {"x": np.array([[1, 2**40]])}, "would cut to int32"),
        (draw, {"seed": 3}, "Put a single value in a list"),
        (draw, {"seed": "abc"}, "Put a single value in a list"),
        (draw, {"seed": []}, "no values"),
        (draw, {}, "one or more axes"),
        (lambda x: x, {"x": [1]}, "must return a dict"),
        (lambda x: {"y": {"z": x}}, {"x": [1]}, "must be an array"),
        (lambda x: {"x": x}, {"x": [1]}, "both an axis and a result"),
        (lambda x: {x: 1}, {"x": ["a", "b"]}, "same names"),
        (lambda x: {"y": jnp.ones((1,) * x)}, {"x": [1, 2]}, "different ranks"),
    ],
)
def test_bad_input_is_refused_at_once(fn, grid, message):
    start = time.process_time()
    with pytest.raises(jc.InputError, match=message):
        sweep(fn, grid)
    assert time.process_time() - start < 2


def test_chunks_shrink_to_the_memory_that_the_compiler_reports(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks.Workers, "_budget", lambda _: 40_000)
    fn = lambda x: {f"y{k}": jnp.full(100, k * x) for k in range(20)}  # noqa: E731
    sweep(fn, {"x": np.arange(50.0)}, folder=tmp_path)
    widths = [len(np.load(path)["ok"]) for path in tmp_path.glob("*.npz")]
    assert sum(widths) == 50 and max(widths) * 20 * 400 <= 40_000


def test_chunks_widen_when_the_compiler_drops_a_large_array(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks.Workers, "_budget", lambda _: 40_000)
    sweep(lambda x: {"y": (x, jnp.full(10**6, x))[0]}, {"x": np.arange(50.0)}, folder=tmp_path)
    assert len(list(tmp_path.glob("*.npz"))) <= cores()
