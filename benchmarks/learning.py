"""The rates of learning: from bilinear observations, and of control from an estimate."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxctrl as jc
from benchmarks import shared

STATES, INPUTS, TRIALS = 5, 3, 100


def bilinear_trial(key, radius, steps):
    """A random plant with poles up to `radius`, and its record under Rademacher inputs."""
    keys = jax.random.split(key, 5)
    A = jnp.diag(radius * jax.random.uniform(keys[0], (STATES,)).at[0].set(1))
    B = jax.random.normal(keys[1], (STATES, INPUTS)) / STATES**0.5
    C = jax.random.normal(keys[2], (INPUTS, STATES)) / INPUTS**0.5
    plant = jc.BilinearSystem(A, B, None, C[:, None])
    u = jc.excitation.rademacher(keys[3], steps, INPUTS)
    noise = jc.GaussianNoise(0.05**2 * np.eye(STATES), 0.1**2)
    run = jc.rollout(
        plant, jc.OpenLoop(u), lambda *_: 0, noise, steps=steps, key=keys[4], record="observations"
    )
    return jc.LinearSystem(A, B, C), u, run.observations[:, 0]


@functools.partial(jax.jit, static_argnums=(1, 2))
def markov_error(radius, steps, history):
    """The median relative error of the estimated Markov parameters."""

    def one(key):
        plant, u, y = bilinear_trial(key, radius, steps)
        few = steps < 2 * INPUTS**2 * history
        found = jc.identify_bilinear(u, y, 1, history, underdetermined=few).markov
        truth = jc.markov_parameters(plant, history + 1)[1:]
        return jnp.linalg.norm(found - truth) / jnp.linalg.norm(truth)

    return jnp.median(jax.vmap(one)(jax.random.split(jax.random.key(0), TRIALS)))


def slope(x, y):
    return np.polyfit(np.log(x), np.log(y), 1)[0]


def bilinear():
    lengths = [1000, 4000, 16000]
    print("median relative error of the Markov parameters; the rows number 9 L at the peak")
    print("radius   L", *(f"{x:>8}" for x in ["half", "peak", "twice", *lengths, "slope"]))
    for radius in 0.5, 0.9, 0.99:
        for history in 4, 12, 36:
            near = [history + int(share * INPUTS**2 * history) for share in (0.5, 1, 2)]
            errors = [markov_error(radius, steps, history) for steps in near + lengths]
            row = *errors, slope(lengths, errors[3:])
            print(f"{radius:6}{history:4}", *(f"{x:8.3f}" for x in row), flush=True)


def control():
    plant, cost = jc.plants.three_state_benchmark(), jc.QuadraticCost(1e-3 * np.eye(3), np.eye(3))
    noise = jc.GaussianNoise(np.eye(3))
    best = jc.expected_cost(plant, jc.lqr(plant, cost), cost, noise)

    def experiment(key):
        u = jc.excitation.gaussian(jax.random.fold_in(key, 1), 6, 3)
        return u, jc.rollout(plant, jc.OpenLoop(u), cost, noise, steps=6, key=key).states

    @functools.partial(jax.jit, static_argnums=1)
    def trial(key, rollouts):
        data = jax.vmap(experiment)(jax.random.split(key, rollouts))
        return data, jc.identify_dynamics(*data).system

    @jax.jit
    def gap(controller):
        """Infinite if the controller does not stabilise the plant."""
        return jnp.nan_to_num(
            jc.expected_cost(plant, controller, cost, noise) / best - 1, nan=jnp.inf, posinf=jnp.inf
        )

    print(f"\nLQR's cost is {best:.9f}. Nominal: 1,000 trials. Robust: the first {TRIALS}.")
    print("rollouts   error  nominal: stable     gap  robust: feasible  stable     gap")
    counts, errors, gaps = [20, 60, 100, 400, 1600, 6400], [], []
    for rollouts in counts:

        def nominal(key, rollouts=rollouts):
            model = trial(key, rollouts)[1]
            return jnp.linalg.norm(model.A - plant.A, 2), gap(jc.lqr(model, cost))

        keys, robust = jax.random.split(jax.random.key(rollouts), 1000), []
        error, excess = jax.lax.map(nominal, keys, batch_size=20)
        for key in keys[: TRIALS * (rollouts <= 1600)]:
            data, model = trial(key, rollouts)
            radii = jc.error_radii(*data, jax.random.fold_in(key, 2**20), samples=200)
            try:
                robust.append(gap(jc.robust_lqr(model, cost, radii)))
            except jc.InfeasibleError:
                continue
        errors.append(np.median(error))
        gaps.append(np.median(excess))
        row = f"{rollouts:8}{errors[-1]:8.4f}{np.isfinite(excess).mean():17.1%}{gaps[-1]:8.4f}"
        if robust:
            row += f"{len(robust) / TRIALS:18.0%}{np.isfinite(robust).mean():8.0%}"
            row += f"{np.median(robust):8.3f}"
        print(row, flush=True)
    rates = [slope(counts[3:], series[3:]) for series in (errors, gaps)]
    print(f"slopes from 400 on: error {rates[0]:.2f}, gap {rates[1]:.2f}")


if __name__ == "__main__":
    print(shared.machine())
    bilinear()
    jax.config.update("jax_enable_x64", True)
    control()
