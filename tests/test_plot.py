import subprocess
import sys

import numpy as np
import pytest
import xarray
from matplotlib.figure import Figure

import jaxctrl as jc
from tests.reference import integrator, noise, wave

AWKWARD = r"_$\frac$ or \$5"  # as mathematics, it would not parse


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.add_subplot()
    figure.draw_without_rendering()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_trajectories_keep_the_time_of_a_continued_run(ax):
    (system, cost), controller = integrator(), jc.LinearController([[0.4, 1.2]])
    run = jc.rollout(system, controller, cost, wave(5))
    run = jc.rollout(system, controller, cost, wave(5), start=run.final)
    assert jc.plot.trajectories({AWKWARD: run, "b": run}, channels=1, ax=ax) is ax
    np.testing.assert_array_equal(ax.lines[0].get_data(), [range(5, 11), run.states[:, 1]])
    assert len(legend(ax)) == 2
    with pytest.raises(jc.InputError, match="recorded observations"):
        jc.plot.trajectories(run, "observations")


def test_a_regret_band_is_students_interval(ax):
    jc.plot.regret({AWKWARD: [[1.0, 2.0], [3.0, 2.0]]}, ax=ax)
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose([heights.min(), heights.max()], [2 - 12.706, 2 + 12.706], 1e-4)


def test_a_heat_map_and_a_rate(ax):
    sizes = np.array([100, 10, 1000])
    cells = np.array([sizes**-0.5, [3e4, 3e2, np.nan]])
    values = xarray.DataArray(cells, {AWKWARD: ["a", AWKWARD], "T": sizes}, name=AWKWARD)
    jc.plot.rate(values, "T", ax=ax)
    assert [label.split()[-1] for label in legend(ax)] == ["-0.50", "2.00"]
    other = jc.plot.heatmap(values, log=True, ax=ax.figure.add_subplot())
    np.testing.assert_array_equal(other.images[0].get_array().filled(np.nan), cells)
    assert [label.get_text() for label in other.get_xticklabels()] == ["100", "10", "1000"]
    with pytest.raises(jc.InputError, match="Select or average"):
        jc.plot.heatmap(values.expand_dims("seed"))


def test_beliefs_singular_values_and_preferences(ax):
    jc.plot.beliefs(np.zeros((3, 1)), np.full((3, 1, 1), 9), np.ones((4, 1)), ax=ax)
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == 6
    other = jc.plot.singular_values([3, 1, 0], order=1, ax=ax.figure.add_subplot())
    np.testing.assert_array_equal(other.lines[0].get_ydata(), [3, 1, np.nan])

    plane = np.linalg.qr(noise(5, 2))[0]
    paths = np.array([[[1, 0], [0.6, 0.8]], [[0, 1], [-0.6, -0.8]]]) @ plane.T
    other = jc.plot.preferences(paths, noise(7, 5), ax=ax.figure.add_subplot())
    np.testing.assert_allclose(np.hypot(*other.lines[-1].get_data()), 1)


def test_importing_jaxctrl_loads_nothing_heavy_and_starts_no_backend():
    script = (
        "import sys, jax, jaxctrl; jax.config.update('jax_num_cpu_devices', 2);"
        "assert not {'xarray', 'pandas', 'matplotlib', 'tqdm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_a_diverged_curve_does_not_flatten_the_rest(ax):
    jc.plot.regret({"wild": [1, 1e36, np.inf], "calm": [[1, 2, 3], [1, 2, 3]]}, ax=ax)
    assert ax.get_ylim() == pytest.approx((0.9, 3.1))
    assert legend(ax) == ["wild (failed)", "calm"]
