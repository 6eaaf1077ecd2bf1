import control
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxctrl as jc

COST = jc.L1Cost()


def test_pid_is_its_transfer_function(x64):
    kp, ki, kd, dt, lag = 2.0, 1.5, 0.3, 0.1, 0.05
    system = jc.LinearSystem.from_continuous([[0, 1], [-1, -1]], [[0], [1]], [[1, 0]], dt=dt)
    reference = np.sin(np.arange(100) / 7) + 1
    pid = jc.PID(kp, ki, kd, reference=reference, dt=dt, filter_time=lag)
    run = jc.rollout(system, pid, COST, np.zeros((100, 2)))

    z, plant = control.tf([1, 0], 1, dt), jc.to_control(system)
    damped = control.feedback(plant, kd * (z - 1) / ((lag + dt) * z - lag))
    loop = control.feedback(damped * (kp + ki * dt * z / (z - 1)))
    assert_allclose(
        run.states[:-1, 0], control.forced_response(loop, U=reference).outputs, atol=1e-9
    )


def test_the_first_step_has_no_derivative_kick():
    assert_allclose(jc.Driver(jc.PID(1, kd=100, dt=1), 3.0).action, [-3])


@pytest.mark.parametrize(
    ("plant", "limits"),
    [
        (jc.LinearSystem(0.95, 0.1), (-1, 1)),
        (jc.Saturated(jc.LinearSystem(0.95, 0.1), -1, 1), None),
    ],
)
def test_the_integral_does_not_wind_up(plant, limits):
    # The first reference is out of reach, so a plain integral would grow for 500 steps.
    reference = np.where(np.arange(600) < 500, 10.0, 1.0)
    pid = jc.PID(2, 0.3, reference=reference, limits=limits, dt=1)
    run = jc.rollout(plant, pid, COST, np.zeros(600))
    assert_allclose(run.actions[499:501, 0], [1, -1])
    assert_allclose(run.states[-1], 1, rtol=1e-3)
