"""Many users at once: `rollout` under `vmap`, arranged to suit the processor."""

import dataclasses
import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxctrl.base.checks import as_count, as_key, check_covers
from jaxctrl.base.errors import DivergenceError, InputError, is_traced
from jaxctrl.base.kernels import LANES
from jaxctrl.base.lanes import lanewise
from jaxctrl.base.threads import cores, in_threads
from jaxctrl.base.tracing import as_pytree_function, compiled
from jaxctrl.core.controller import Controller
from jaxctrl.core.disturbance import Disturbance, Signal
from jaxctrl.core.loop import LoopState
from jaxctrl.core.rollout import Run, rollout
from jaxctrl.preferences.sphere import Direction, as_directions
from jaxctrl.preferences.users import User, as_user, dissatisfaction

_BLOCK_BYTES = 15_000  # a block of users takes all its steps in one kernel, while it is in cache
# A longer preference fills vectors by itself. Its products are library calls, which want more rows.
_SHORT, _LIBRARY_BLOCK_BYTES = 40, 192_000
_CHUNKS_PER_CORE = 8
_WORK_PER_CHUNK = 2 * 10**6  # entries times steps; less does not repay a thread


class _Calm(Disturbance):
    """No noise, in a form that the compiler can see is none."""

    def step(self, state: None, zero: Signal, x: Any, u: Any, t: Any) -> tuple[Signal, None]:
        return zero, None


def simulate(
    user: User,
    recommender: Controller | Callable[[Direction, Any], Controller],
    preferences: Any,
    *,
    steps: int,
    noise: Any = None,
    key: PRNGKeyArray | None = None,
    start: LoopState | None = None,
    cost: Any = dissatisfaction,
    record: Collection[str] = ("states", "actions", "costs"),
) -> Run:
    """Roll out each user of a population. Every array in the result has a leading user axis.

    Args:
        user: the dynamics that all users share.
        recommender: each user meets a copy, so a `Randomised` one shows all the same items.
            Or a function `(preference, key) -> Controller`, to build each user their own.
        preferences: the first preferences, one user a row.
        steps: the length of the run.
        noise: a disturbance, such as `GaussianNoise(measurement=...)` for noisy ratings.
        key: gives each user independent noise, and a key for their recommender.
        start: an earlier call's `final`, to continue it exactly. Pass the same `preferences` and
            `key` as then, from which each user's recommender is built.
        cost: as in `rollout`.
        record: as in `rollout`. With `()`, only `final` and the totals are kept.

    Raises:
        DivergenceError: a user's run stopped being finite. If traced, its `ok` is False instead.
    """
    x0 = as_directions(preferences, "preferences", ("users", as_user(user).state_dim))
    if not isinstance(recommender, Controller):
        recommender = as_pytree_function(recommender, "recommender, if it is not a Controller,")
    steps, key = as_count(steps, "steps"), None if key is None else as_key(key)
    record = (record,) if isinstance(record, str) else tuple(sorted(record))
    if start is not None and not (isinstance(start, LoopState) and start.x.shape == x0.shape):
        raise InputError(f"start must be the `final` of a simulation of these {len(x0)} users.")
    if start is not None and not is_traced(start.t):
        limits = {"user": user.steps, "recommender": getattr(recommender, "steps", None)}
        check_covers(int(start.t[0]) + steps, limits)
    setting = user, recommender, cost, _Calm() if noise is None else noise, key, start

    chunks, blocks, block = _arrangement(x0, steps)

    def run_chunk(number: int, blocks: int = blocks) -> Run:
        return _run_chunk(setting, x0, np.int32(number), (blocks, block), steps, record)

    # The first chunk compiles for them all, and shows up a transformation that the arguments hide.
    if is_traced((setting, x0)) or is_traced(first := run_chunk(0)):
        return _join([run_chunk(0, chunks * blocks)], len(x0))
    run = _join([first, *in_threads(run_chunk, range(1, chunks), cores())], len(x0))
    if len(failed := np.flatnonzero(~np.asarray(run.ok))):
        raise DivergenceError(
            f"The runs of {len(failed)} users stopped being finite, first user {failed[0]}'s. "
            "An item may be zero, which has no direction, or the noise or the cost not finite."
        )
    return run


def _arrangement(x0: Array, steps: int) -> tuple[int, int, int]:
    """How many chunks to dispatch, how many blocks each runs in turn, and a block's size."""
    users, d = x0.shape
    if jax.default_backend() != "cpu":
        return 1, 1, users
    room = _BLOCK_BYTES if d <= _SHORT else _LIBRARY_BLOCK_BYTES
    blocks = -(-users // max(room // (d * x0.itemsize), LANES))
    worthwhile = max(x0.size * steps // _WORK_PER_CHUNK, 1)
    chunks = min(blocks, worthwhile, _CHUNKS_PER_CORE * cores())
    if chunks > cores():
        chunks += -chunks % cores()  # so that the cores finish together
    blocks = -(-blocks // chunks)
    return chunks, blocks, -(-users // (chunks * blocks * LANES)) * LANES


@compiled
def _run_chunk(
    setting: tuple[Any, ...],
    x0: Array,
    number: Any,
    shape: tuple[int, ...],
    steps: int,
    record: tuple[str, ...],
) -> Run:
    user, recommender, cost, noise, key, start = setting

    def run_user(index: Array) -> Run:
        keys = (None, None) if key is None else jax.random.split(jax.random.fold_in(key, index))
        x = x0[index]
        own = recommender if isinstance(recommender, Controller) else recommender(x, keys[1])
        if start is None:
            return rollout(user, own, cost, noise, steps=steps, key=keys[0], x0=x, record=record)
        # All users are at one step, and what depends on that alone is computed once.
        origin = dataclasses.replace(jax.tree.map(lambda leaf: leaf[index], start), t=start.t[0])
        return rollout(user, own, cost, noise, steps=steps, start=origin, record=record)

    size = math.prod(shape)
    # The last user fills any spare places.
    indices = jnp.minimum(number * size + jnp.arange(size), len(x0) - 1)
    run_block = partial(lanewise, run_user) if x0.shape[1] <= _SHORT else jax.vmap(run_user)
    return jax.lax.map(run_block, indices.reshape(shape))


@compiled
def _join(runs: list[Run], users: int) -> Run:
    def join(*parts: Array) -> Array:
        whole = jnp.concatenate(parts)
        return whole.reshape(math.prod(whole.shape[:2]), *whole.shape[2:])[:users]

    return jax.tree.map(join, *runs)
