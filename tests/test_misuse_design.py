"""What users really pass to the models, the searches and the tools for experiments."""

import zipfile

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl import disturbances, plants
from jaxctrl.experiments.sweeps import results
from tests.forms import assert_same, assert_takes_every_form, equal_forms
from tests.reference import integrator, lqr_gain, policy_response, simulate

RNG = np.random.default_rng(0)
SYSTEM, COST = integrator()
A, B = np.float64(SYSTEM.A), np.float64(SYSTEM.B)
K = lqr_gain(A, B)
GAIN = jc.LinearController(K)
W, X0, U = (
    RNG.integers(1, 5, shape) * RNG.choice([-1.0, 1], shape) for shape in [(6, 2), 2, (6, 1)]
)
UNITS = 1e-12, 1e-5, 1, 1e12
GAPS = "NaN", "infinity"


def leaves_of(build):
    return lambda **arrays: jax.tree.leaves(build(**arrays))


def weighted(unit):
    """The cost on signals in these units."""
    return jc.QuadraticCost(np.eye(2) / unit**2, 1 / unit**2)


def policy(w, x0=(0, 0), cost=COST, **options):
    return jc.best_disturbance_action(SYSTEM, cost, w, 1, x0=x0, **options).M


def gain(w, x0=(0, 0), cost=COST):
    return jc.best_linear(SYSTEM, cost, w, x0=x0, starts=1).K


def plan(x0, guess=U, limits=(-1, 1), cost=COST):
    return jc.ilqr(SYSTEM, cost, x0, guess=guess, limits=limits).actions


def worst(bound, x0=(0, 0), disturbance_matrix=B, cost=COST):
    options = {"steps": 3, "x0": x0, "disturbance_matrix": disturbance_matrix, "iterations": 40}
    return jc.worst_disturbance(SYSTEM, GAIN, cost, bound=bound, **options).total_cost


def trained(w, x0, cost=COST):
    return jc.train(SYSTEM, GAIN, cost, w, x0=x0, iterations=3).controller.K


def cubic(x, u, t):
    return x + 0.1 * (u - x**3)


CUBIC = jc.NonlinearSystem(cubic, 2, 2)


def accumulate(y, total):
    return total[:1], total + y / 2


def hold(model, cost):
    return jc.LinearController(model.A)


FORMS = {
    "best_disturbance_action": (policy, {"w": W, "x0": X0, "K": K}),
    "best_linear": (gain, {"w": W, "x0": X0}),
    "ilqr": (plan, {"x0": X0, "guess": U}),
    "worst_disturbance": (worst, {"bound": 2, "x0": X0, "disturbance_matrix": B}),
    "linearize": (lambda x, u: jc.linearize(CUBIC, x, u), {"x": W, "u": W[1:]}),
    "around": (lambda x, u: jc.around(CUBIC, hold, COST, x, u), {"x": X0, "u": X0**3}),
    "Shifted": (lambda **point: jc.Shifted(GAIN, **point), {"observation": X0, "action": [2]}),
    "QuadraticCost": (
        jc.QuadraticCost,
        {"Q": np.eye(2), "R": [[2]], "S": B, "terminal": np.eye(2), "reference": W},
    ),
    "HuberCost": (
        lambda **given: jc.HuberCost(**given)(jnp.float32(X0), jnp.ones(1), 0),
        {"state_weight": [1, 2], "action_weight": [3], "delta": 2, "reference": X0},
    ),
    "L1Cost": (jc.L1Cost, {"state_weight": [1, 2], "action_weight": 3}),
    "SoftBounds": (lambda weight: jc.SoftBounds(state=(0, 1), weight=weight), {"weight": 2}),
    "Gaussian": (disturbances.Gaussian, {"std": [1, 2]}),
    "Uniform": (disturbances.Uniform, {"bound": [1, 2]}),
    "Constant": (disturbances.Constant, {"value": X0}),
    "Sinusoid": (disturbances.Sinusoid, {"frequency": [1, 2], "amplitude": X0, "phase": 1}),
    "RandomWalk": (disturbances.RandomWalk, {"std": [1, 2]}),
    "Autoregressive": (disturbances.Autoregressive, {"coefficients": [0.5, 0.2], "std": 2}),
    "Adversary": (disturbances.Adversary, {"bound": 2}),
    "double_integrator": (plants.double_integrator, {"dt": 2}),
    "mass_spring_chain": (
        lambda **given: plants.mass_spring_chain(2, **given),
        {"mass": [1, 2], "stiffness": [3, 1], "damping": 1, "dt": 1},
    ),
    "thermal_building": (
        lambda **given: plants.thermal_building(2, **given),
        {"capacity": [1e6, 2e6], "envelope": [50, 70], "partition": 90, "dt": 600},
    ),
    "pendulum": (plants.pendulum, {"mass": 2, "length": 1, "damping": 1, "gravity": 9, "dt": 0.1}),
    "cart_pole": (plants.cart_pole, {"cart_mass": 2, "pole_mass": 1, "friction": 1}),
    "NonlinearSystem": (lambda dt: jc.NonlinearSystem(cubic, 2, 2, dt=dt), {"dt": 2}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_answer_or_names_its_argument(name):
    function, arrays = FORMS[name]
    # One row of references is a cost for one step, which a longer run refuses.
    assert_takes_every_form(leaves_of(function), skip=[("reference", "a row")], **arrays)


def test_training_takes_every_form():
    # A row is a list of one scenario, which gives the same answer from another program.
    assert_takes_every_form(trained, skip=[("x0", "a row")], w=W, x0=X0)


def test_records_take_every_form_or_are_refused_by_the_run():
    def run(values, actions):
        w = disturbances.Switching([disturbances.Recorded(values)], 2)
        return jc.rollout(SYSTEM, jc.OpenLoop(actions), COST, w, steps=6).states

    transposed = [("values", "transposed"), ("actions", "transposed")]
    assert_takes_every_form(run, skip=transposed, values=W, actions=U)
    for given in (W.T, U), (W, U.T):
        with pytest.raises(jc.InputError, match="covers only"):
            run(*given)


def test_limits_parameters_and_memories_take_every_form():
    def boxes(low, high):
        mpc = jc.MPC(CUBIC, COST, lookahead=2, limits=(low, high))
        return jc.Saturated(CUBIC, low, high).limits, mpc.limits, jc.SoftBounds(state=(low, high))

    endless = [("low", "infinity"), ("high", "infinity")]
    assert_takes_every_form(boxes, skip=endless, low=[-1, -2], high=[3, 4])
    for _, form in equal_forms(abs(X0)):
        plant = jc.NonlinearSystem(lambda x, u, t, p: p["gain"] * x, 2, 1, params={"gain": form})
        assert_allclose(plant.step(jnp.ones(2), jnp.ones(1), 0, 0), abs(X0))
        summing = jc.ModuleController(accumulate, form)
        assert_allclose(
            jc.rollout(SYSTEM, summing, COST, W[:1], x0=[1, 1]).final.controller_state,
            abs(X0) + 0.5,
        )


@pytest.mark.parametrize("unit", UNITS)
def test_signals_in_extreme_units_give_the_rescaled_answer(unit):
    offset, jacobian = policy_response(A, B, K, W, memory=1)
    best = np.linalg.lstsq(jacobian, -offset)[0].reshape(1, 1, 2)
    signs = 1 - 2 * (np.arange(8)[:, None, None] >> np.arange(3)[:, None] & 1)
    corner = max(np.sum(simulate(A, B, K, lambda t: [], d @ B.T) ** 2) for d in signs)
    for cost, size in (COST, unit**2), (weighted(unit), 1):
        assert_same(policy(unit * W, cost=cost, K=K), best)
        assert_same(gain(unit * W, cost=cost), gain(W), 1e-3)
        assert_same(plan(unit * X0, unit * U, (-unit, unit), cost) / unit, plan(X0))
        assert_same(trained(unit * W, unit * X0, cost), trained(W, X0), 1e-3)
        assert_allclose(worst(unit, cost=cost), size * corner, rtol=1e-4)
    push = disturbances.Adversary(unit).step(None, jnp.zeros(2), unit * jnp.array([3.0, 4]), 0, 0)[
        0
    ]
    assert_allclose(push, [0.6 * unit, 0.8 * unit], rtol=1e-6)


@pytest.mark.parametrize("unit", UNITS)
def test_a_plant_in_extreme_units_is_the_rescaled_plant(unit):
    chain = plants.mass_spring_chain(
        2, mass=[unit, unit], stiffness=[unit, unit], damping=unit, dt=1
    )
    usual = plants.mass_spring_chain(2, mass=[1, 1], stiffness=[1, 1], damping=1, dt=1)
    assert_same((chain.A, chain.B * unit), (usual.A, usual.B))
    leaky = jc.LinearSystem(0.5, 1 / unit)
    assert_allclose(jc.around(leaky, hold, None, x=3).action, [1.5 * unit], rtol=1e-5)


def test_one_step_of_a_scalar_plant():
    """From x = 3 under `x' = 2 x + u`, the cost `x^2 + u^2 + x'^2` is least at u = -3."""
    system, cost = jc.LinearSystem(2, 1), jc.QuadraticCost(1, 1, terminal=1)
    assert_allclose(jc.ilqr(system, cost, 3, steps=1).actions, [[-3]], rtol=1e-5)
    assert not jc.best_disturbance_action(system, cost, [1], x0=3).M.any()
    run = jc.rollout(system, jc.LinearController(2), cost, [0], x0=3)
    assert_allclose(jc.regret(system, run, cost, jc.LinearController(1)), [18], rtol=1e-5)
    assert jc.linearize(system, [[3], [6]], [0]).steps == 1


EMPTY, RUN = np.zeros((0, 2)), {"system": SYSTEM, "controller": GAIN, "cost": COST}


def run_of(w=W, controller=GAIN):
    return jc.rollout(SYSTEM, controller, COST, w, steps=len(W))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: policy(EMPTY), "rows in w"),
        (lambda: gain(EMPTY), "rows in w"),
        (lambda: policy(W, sensor_errors=W[1:]), "sensor_errors covers only 5"),
        (lambda: policy(W, cost=jc.QuadraticCost(np.eye(2), 1, reference=W[1:])), "cost covers"),
        (lambda: jc.best_linear(jc.LinearSystem(A, B, C=[[1, 0]]), COST, W), "system has outputs"),
        (lambda: jc.best_disturbance_action(SYSTEM, COST, W, memory=2.5), "memory"),
        (lambda: jc.regret(SYSTEM, W, COST), "run must"),
        (lambda: jc.regret(SYSTEM, run_of(), COST, K), "against must"),
        (lambda: jc.regret(run_of(), SYSTEM, COST), "run must"),
        (lambda: trained(EMPTY, X0), "with w or x0 for more"),
        (lambda: jc.train(**RUN, w=W, iterations=0), "iterations"),
        (lambda: jc.train(SYSTEM, K, COST, W), "controller"),
        (lambda: jc.worst_disturbance(**RUN, steps=0, bound=1), "steps"),
        (lambda: worst(-1), "bound"),
        (lambda: jc.ilqr(SYSTEM, COST, X0, steps=0), "steps"),
        (lambda: plan(X0, guess=U[:0]), "guess"),
        (lambda: plan(X0, limits=(1, -1)), "limits"),
        (lambda: plan(X0, limits=([0, 0], [1, 1])), "limits"),
        (lambda: plan(X0, limits=(np.inf, np.inf)), "limits"),
        (lambda: jc.Saturated(SYSTEM, [0, 0], 1), "low"),
        (lambda: jc.MPC(SYSTEM, COST, lookahead=0), "lookahead"),
        (lambda: jc.MPC(jc.LinearSystem(A, B, C=A), COST, lookahead=2), "system has outputs"),
        (lambda: jc.linearize(CUBIC, EMPTY, EMPTY), "rows in u"),
        (lambda: jc.OpenLoop([[1], [2, 3]]), "actions"),
        (lambda: jc.ModuleController(K), "module"),
        (lambda: jc.ModuleController(cubic, np.array([np.nan])), "memory"),
        (lambda: jc.NonlinearSystem(cubic, 2, 2, params={"gain": "high"}), "params"),
        (lambda: disturbances.Autoregressive([]), "coefficients"),
        (lambda: disturbances.Switching(disturbances.Gaussian(), 5), "regimes"),
        (lambda: disturbances.Switching([W], 0), "every"),
        (lambda: run_of(disturbances.Adversary(1, lambda x: x)), "strategy"),
        (lambda: run_of(disturbances.Constant([1, 2, 3])), "value"),
        (lambda: plants.mass_spring_chain(2, actuated=[2]), "actuated"),
        (lambda: plants.mass_spring_chain(2, actuated=0.5), "actuated"),
        (lambda: plants.pendulum(substeps=None), "substeps"),
        (lambda: jc.compare(SYSTEM, {"a": GAIN}, COST, {"a": W}, x0=[0, np.nan]), "x0"),
        (lambda: jc.compare(SYSTEM, {"a": GAIN}, COST, {"a": W.T}), "disturbance 'a'"),
        (lambda: jc.compare(SYSTEM, {"a": GAIN}, COST, {"a": W + np.nan}), "disturbance 'a'"),
        (lambda: jc.compare(SYSTEM, {"a": GAIN}, COST, {"a": EMPTY}), "steps"),
        (lambda: jc.save(SYSTEM, "swapped.npz"), "first argument"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(jc.InputError, match=message):
        call()


def test_an_ode_that_is_too_fast_for_the_default_step_is_refused():
    def decay(x, u, time, rate):
        return -rate * x

    def after_a_step(rate, **options):
        plant = jc.NonlinearSystem.from_continuous(decay, 1, 1, dt=1, params=rate, **options)
        return plant.step(jnp.ones(1), jnp.zeros(1), 0, 0)

    with pytest.raises(jc.InputError, match="Pass substeps"):
        after_a_step(2.5)
    assert_allclose(after_a_step(2.5, substeps=20), np.exp(-2.5), rtol=1e-4)
    batch = jax.jit(jax.vmap(after_a_step))(jnp.array([0.1, 2.5]))
    assert_allclose(batch[:, 0], [np.exp(-0.1), np.nan], rtol=1e-4)


def test_a_plant_that_captures_a_traced_value_can_be_linearised():
    def slopes(gain):
        plant = jc.NonlinearSystem(lambda x, u, t: gain * x + u, 1, 1)
        return jc.linearize(plant).A[0, 0], jc.around(plant, hold, None, x=1, u=0.5).action[0]

    assert_allclose(jax.jit(slopes)(0.5), [0.5, 0.5])


def test_an_axis_and_seeds_take_every_form():
    for _, form in equal_forms(X0):
        swept = jc.sweep(lambda x: {"half": x / 2}, {"x": form}, progress=False)
        assert_allclose([swept.x, 2 * swept.half], [X0, X0])
    swept = jc.sweep(lambda x: {"half": x / 2}, {"x": [np.nan, np.inf, 1e-12]}, progress=False)
    assert swept.ok.values.tolist() == [False, False, True]

    def totals(w, seeds):
        options = {"seeds": seeds, "against": "a", "progress": False}
        return jc.compare(SYSTEM, {"a": GAIN}, COST, {"w": w}, **options).runs.total_cost

    for (_, w), seeds in zip(
        equal_forms(W),
        [[3], np.array([3]), jnp.array([3]), (3,), range(3, 4), pd.Series([3])],
        strict=True,
    ):
        assert_allclose(
            totals(w, seeds), np.sum(simulate(A, B, K, lambda t: [], W) ** 2), rtol=1e-5
        )


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/task", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")],
)
def test_a_sweep_heeds_a_containers_memory_limit(tmp_path, monkeypatch, line, file):
    files = {"proc/self/cgroup": line, f"sys/fs/cgroup/{file}": "100000000"}
    for name, text in (files | {"sys/fs/cgroup/job/task/memory.max": "max"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(results, "_ROOT", tmp_path)
    with pytest.raises(jc.InputError, match=r"may use 0\.1 GB"):
        jc.sweep(lambda x: {"y": jnp.zeros(10**6)}, {"x": range(100)})


def test_a_file_survives_being_zipped_again_and_any_other_is_named(tmp_path):
    value = {"edges": np.array([np.nan, -np.inf, 1e-300]), "empty": EMPTY, "scalar": np.int8(3)}
    jc.save(saved := tmp_path / "no suffix", value)
    with (
        zipfile.ZipFile(saved) as old,
        zipfile.ZipFile(tmp_path / "again", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    np.testing.assert_equal(jc.load(str(tmp_path / "again")), value)
    np.savez(tmp_path / "numpy.npz", A=A)
    eqx.tree_serialise_leaves(tmp_path / "leaves.eqx", SYSTEM)
    for name in "numpy.npz", "leaves.eqx":
        with pytest.raises(jc.InputError, match=name):
            jc.load(tmp_path / name)
    with pytest.raises(jc.InputError, match="DataFrame"):
        jc.save(saved, pd.DataFrame(W))


def drawn(plot):
    """The points of every line. One pair of axes serves all, as making them is slow."""
    ax = Figure().subplots()

    def points(**arrays):
        for artist in *ax.lines, *ax.collections:
            artist.remove()
        return [line.get_xydata() for line in plot(**arrays, ax=ax).lines]

    return points


@pytest.mark.parametrize(
    ("plot", "arrays"),
    [
        (jc.plot.regret, {"curves": W[:, 0]}),
        (jc.plot.singular_values, {"values": [4, 2, 1]}),
        (jc.plot.beliefs, {"means": W, "covariances": np.tile(np.eye(2), (6, 1, 1)), "truth": W}),
        (jc.plot.preferences, {"states": W, "catalogue": W[:3]}),
    ],
)
def test_a_plot_takes_every_form(plot, arrays):
    # A gap is drawn as one. A matrix of curves or of states is valid either way up.
    skip = [(name, gap) for name in arrays for gap in GAPS]
    skip += [("curves", "a column"), ("states", "transposed")]
    assert_takes_every_form(drawn(plot), skip=skip, **arrays)


GRID = xarray.DataArray(abs(W), {"steps": np.arange(6) + 1, "gain": [1, 2]})


@pytest.mark.parametrize(
    ("plot", "arguments", "message"),
    [
        (jc.plot.regret, [[]], "curves"),
        (jc.plot.preferences, [EMPTY], "states"),
        (jc.plot.beliefs, [W.T, np.ones((6, 2, 2))], "means"),
        (jc.plot.trajectories, [W], "runs"),
        (jc.plot.heatmap, [W], "values"),
        (jc.plot.heatmap, [GRID[:0]], "values"),
        (jc.plot.rate, [GRID, "seed"], "against"),
        (jc.plot.rate, [GRID.drop_vars("steps"), "steps"], "positive"),
    ],
)
def test_a_mistake_in_a_plot_is_named(plot, arguments, message):
    with pytest.raises(jc.InputError, match=message):
        plot(*arguments)
