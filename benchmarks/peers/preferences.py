"""Preference dynamics and the harm model, beside vectorised NumPy, SciPy, cvxpy and plain JAX."""

from functools import partial

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxctrl as jc
from benchmarks.peers.harness import Row, called, close
from jaxctrl import preferences as prefs

ETA, KEY = 0.1, jax.random.key(0)


def directions(rng, *shape):
    vectors = rng.standard_normal(shape, np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def numpy_block(users, items_for):
    """Step biased users in place through items that are shared, (d,), or their own, (d, users)."""
    x = users.T.copy()
    (rating, scale, total), work = np.zeros((3, len(users)), np.float32), np.empty_like(x)
    for q in items_for(x):
        np.dot(q, x, out=rating) if q.ndim == 1 else np.einsum("ij,ij->j", q, x, out=rating)
        total += rating
        x += np.multiply(q.reshape(len(x), -1), np.multiply(ETA, rating, out=scale), out=work)
        np.einsum("ij,ij->j", x, x, out=scale)
        x *= np.divide(1, np.sqrt(scale, out=scale), out=scale)
    return total


def population_rows(rng, kind, users, steps, d):
    catalogue, x0 = directions(rng, 50, d), directions(rng, users, d)
    user, columns = prefs.BiasedAssimilation(catalogue, ETA, revealed=True), catalogue.T.copy()
    shown = catalogue[rng.integers(50, size=steps)]

    def chosen(choose):
        return lambda x: (columns.take(choose(x), axis=1, mode="clip") for _ in range(steps))

    recommender, items_for = {
        "shared": (prefs.Fixed(shown), lambda x: shown),
        "greedy": (prefs.Greedy(user), chosen(lambda x: (x.T @ columns).argmax(axis=1))),
        "own": (
            lambda _, key: prefs.Randomised(catalogue, key),
            chosen(lambda x: rng.integers(50, size=x.shape[1])),
        ),
    }[kind]

    def ours():
        return prefs.simulate(user, recommender, x0, steps=steps, key=KEY, record=()).total_cost

    def theirs(size):
        blocks = np.array_split(x0, -(-users // size))
        return steps - np.concatenate([numpy_block(block, items_for) for block in blocks])

    peers = {f"NumPy, blocks of {size}": partial(theirs, size) for size in (2500, 12_500)}
    size = f"{kind} {users} x T={steps} d={d}"
    yield Row("simulate", "eager", size, ours, peers, lambda *x: close(*map(np.mean, x), 1e-2))


def sign_rows(rng, users=50_000, steps=100, d=4):
    """Plain assimilation, under a recommender that follows each user's ratings."""
    item, x0 = directions(rng, d), directions(rng, users, d)
    user, recommender = prefs.Assimilation([item, -item], ETA), prefs.SignLearner([item, -item])

    def ours():
        return prefs.simulate(user, recommender, x0, steps=steps, record=()).total_cost

    def block(users):
        x, (liking, total) = users.T.copy(), np.zeros((2, len(users)), np.float32)
        for _ in range(steps):
            sign, rating = np.copysign(np.float32(1), liking), item @ x
            liking += rating
            total += sign * rating
            x += ETA * item[:, None] * sign
            x /= np.sqrt(np.einsum("ij,ij->j", x, x))
        return steps - total

    peers = {"NumPy": lambda: np.concatenate([block(x) for x in np.array_split(x0, 5)])}
    size = f"sign {users} x T={steps} d={d}"
    yield Row("simulate", "eager", size, ours, peers, lambda *x: close(*map(np.mean, x), 1e-2))


def plain_path(x, items):
    """The last preference and the ratings."""

    def step(x, q):
        moved = x + ETA * (x @ q) * q
        return moved / jnp.linalg.norm(moved), x @ q

    return jax.lax.scan(step, x / jnp.linalg.norm(x), items)


def user_rows(rng, steps, d):
    items, x0 = directions(rng, steps, d), directions(rng, d)
    user, w, size = prefs.BiasedAssimilation(items, ETA), np.zeros_like(items), f"T={steps} d={d}"

    def ours(x0, shown, w):
        return jc.rollout(user, shown, prefs.dissatisfaction, w, x0=x0, record=()).total_cost

    def plain(x0, items):
        return jnp.sum(1 - plain_path(x0, items)[1])

    for way, wrap in {"jit": lambda f: f, "grad": jax.grad}.items():
        peers = {"plain JAX": called(wrap(plain), x0, items)}
        yield Row("one user", way, size, called(wrap(ours), x0, prefs.Fixed(items), w), peers, 1e-2)


def estimation_rows(rng, steps, d):
    items, x0 = directions(rng, steps, d), directions(rng, d)
    user, noise = prefs.BiasedAssimilation(items, ETA), rng.normal(0, 0.05, steps)
    ratings = np.float32(plain_path(x0, items)[1] + noise)

    def residuals(x):
        return jnp.append(plain_path(x, items)[1] - ratings, x @ x - 1)

    compiled = jax.jit(residuals), jax.jit(jax.jacfwd(residuals))

    def theirs():
        """One search, from a regression on the first ratings, with derivatives by JAX."""
        guess = np.linalg.lstsq(items[: 4 * d], ratings[: 4 * d])[0]
        return scipy.optimize.least_squares(compiled[0], guess, compiled[1]).x

    def ours():
        return prefs.estimate_preference(user, items, ratings).initial

    yield Row("estimate_preference", "eager", f"T={steps} d={d}", ours, {"SciPy": theirs}, 1e-2)


def measure_rows(rng, users=2000, steps=200, d=5):
    x, items = directions(rng, users, steps + 1, d), directions(rng, users, steps, d)
    catalogue, size = directions(rng, 30, d), f"{users} x T={steps} d={d}"
    states, actions = jnp.asarray(x), jnp.asarray(items)
    final = jc.LoopState(steps, states[:, -1], None, None, None)
    run = jc.Run(0, 0, True, final, states, actions, *[None] * 5)

    def polarisation():
        moments = x.transpose(1, 2, 0) @ x.swapaxes(0, 1) / users
        return np.sum(moments**2, axis=(1, 2)) - np.sum(x.mean(axis=0) ** 2, axis=1) ** 2

    def regret():
        best = (catalogue @ x.reshape(-1, d).T).max(axis=0).reshape(users, -1)[:, :-1]
        return np.cumsum(best - np.einsum("utd,utd->ut", x[:, :-1], items), axis=1)

    for name, arguments, peer in [
        ("homogenisation", [states], lambda: np.sum(x.mean(axis=0) ** 2, axis=1)),
        ("polarisation", [states], polarisation),
        ("drift", [states], lambda: np.arccos((x @ x[:, 0, :, None])[..., 0].clip(-1, 1))),
        ("regret", [run, catalogue], regret),
    ]:
        ours = partial(getattr(prefs, name), *arguments)
        yield Row("preference measures", "eager", f"{name} {size}", ours, {"NumPy": peer})


def steering_rows(rng, items, d):
    catalogue, target = directions(rng, items, d), directions(rng, d)
    user = prefs.BiasedAssimilation(catalogue)

    def theirs():
        along, across = catalogue @ target, catalogue @ scipy.linalg.null_space(target[None])
        weights, gap = cp.Variable(items, nonneg=True), cp.Variable()
        squares = np.einsum("ki,kj->kij", across, across).reshape(items, -1)
        rivals = cp.reshape(weights @ squares, (d - 1, d - 1), order="C")
        constraints = [cp.sum(weights) == 1, weights @ (along[:, None] * across) == 0]
        constraints.append((weights @ along**2 - gap) * np.eye(d - 1) >> rivals)
        return cp.Problem(cp.Maximize(gap), constraints).solve(solver=cp.CLARABEL)

    ours, size = lambda: prefs.steering_weights(user, target).gap, f"{items} items d={d}"
    yield Row("steering_weights", "eager", size, ours, {"cvxpy": theirs})


class NumpyHarm:
    """The harm model with its default rates, for a row of profiles at a time."""

    def __init__(self, model):
        self.items, self.slates = np.asarray(model.catalogue), np.asarray(model.slates)
        self.harmful = np.asarray(model.harmful, np.float32)
        self.members = np.eye(len(self.items), dtype=np.float32)[self.slates].sum(axis=1)

    def choices(self, profiles, policy):
        scores = np.exp(profiles @ self.items.T)
        shares = policy / (scores @ self.members.T + 1)
        ignored = shares.sum(axis=-1, keepdims=True)
        browsed = ignored * scores / scores.sum(axis=-1, keepdims=True)
        objective = 1 - ignored[..., 0] - 100 * browsed @ self.harmful
        return shares @ self.members * scores + browsed, objective

    def rest(self, inherent, policy):
        """The profiles and the objectives, by iterating the fixed-point equation."""
        profiles, change = inherent, np.inf
        while change > 1e-6:
            chances, objective = self.choices(profiles, policy)
            last, profiles = profiles, (0.15 * inherent + 0.25 * chances @ self.items) / 0.4
            change = np.abs(profiles - last).max()
        return profiles, objective

    def top(self, profiles):
        best = (np.exp(profiles @ self.items.T) @ self.members.T).argmax(axis=-1)
        return np.eye(len(self.slates), dtype=np.float32)[best]

    def alternate(self, inherent):
        last, policy = 0, self.top(inherent)
        while (policy != last).any():
            last, policy = policy, self.top(self.rest(inherent, policy)[0])
        return policy

    def optimise(self, inherent):
        """SLSQP from the uniform policy alone, with all its finite differences in one batch."""
        count, step = len(self.slates), 1e-4
        nudges = step * np.eye(count + 1, count)

        def loss(policy):
            values = self.rest(np.tile(inherent, (count + 1, 1)), policy + nudges)[1]
            return -values[-1], (values[-1] - values[:-1]) / step

        simplex = {"constraints": scipy.optimize.LinearConstraint(np.ones(count), 1, 1)}
        start, bounds = np.full(count, 1 / count), [(0, 1)] * count
        return scipy.optimize.minimize(loss, start, jac=True, bounds=bounds, **simplex).x

    def sample(self, rng, inherent, steps):
        """The last profiles and total costs of users who are shown slates at random."""
        x, everyone, costs = inherent, np.arange(len(inherent)), 0
        for _ in range(steps):
            scores = np.exp(x @ self.items.T)
            slate = self.members[rng.integers(len(self.slates), size=len(x))]
            browsing = scores / scores.sum(axis=1, keepdims=True)
            totals = np.cumsum(scores * slate + browsing, axis=1)
            costs += (100 * browsing @ self.harmful + 1) / totals[:, -1] - 1
            chosen = (totals < (rng.random(len(x)) * totals[everyone, -1])[:, None]).sum(axis=1)
            x = 0.15 * inherent + 0.25 * self.items[chosen] + 0.6 * x
        return x, costs


def harm_rows(rng, items=20, d=3, users=2000):
    model = prefs.HarmModel(directions(rng, items, d), np.arange(items) < 4, 2)
    peer, profiles = NumpyHarm(model), directions(rng, users, d)
    uniform, one = np.asarray(prefs.uniform_policy(model)), profiles[0]

    def mostly_equal(ours, theirs):
        return np.mean(np.argmax(ours, axis=1) == theirs.argmax(axis=1)) > 0.99

    def as_good(*policies):
        ours, theirs = (peer.rest(one, np.asarray(policy))[1] for policy in policies)
        return ours > theirs - 1e-3

    def resting(profile):
        return prefs.stationary(model, profile, uniform).objective

    def sampled(profile, key):
        user, shown = prefs.ChoosingUser(model, profile, key), prefs.SlateRecommender
        setting = shown(model, uniform, key), prefs.HarmCost(model), np.zeros((50, d))
        run = jc.rollout(user, *setting, x0=profile, record=())
        return run.final.x, run.total_cost

    def same_spreads(*results):
        return close(*([np.std(part) for part in result] for result in results), 0.05)

    def chances(profile):
        return prefs.choice_probabilities(model, profile, uniform).items

    top, alternating = (partial(f, model) for f in (prefs.top_k_policy, prefs.alternating_policy))
    for name, ours, theirs, agree in [
        ("choices", chances, lambda: peer.choices(profiles, uniform)[0], 1e-3),
        ("stationary", resting, lambda: peer.rest(profiles, uniform)[1], 1e-3),
        ("top-k", top, lambda: peer.top(profiles), mostly_equal),
        ("alternating", alternating, lambda: peer.alternate(profiles), mostly_equal),
    ]:
        ours, size = called(jax.vmap(ours), profiles), f"{name} {users} users"
        yield Row("harm model", "vmap", size, ours, {"NumPy": theirs}, agree)
    ours = called(jax.vmap(sampled), profiles, jax.random.split(KEY, users))
    peers, size = {"NumPy": partial(peer.sample, rng, profiles, 50)}, f"sampled {users} x T=50"
    yield Row("harm model", "vmap", size, ours, peers, same_spreads)
    peers = {"NumPy": lambda: peer.rest(one, uniform)[1]}
    yield Row("harm model", "eager", "stationary", partial(resting, one), peers)
    ours, peers = (
        partial(prefs.optimised_policy, model, one),
        {"SciPy": partial(peer.optimise, one)},
    )
    yield Row("optimised_policy", "eager", f"{len(uniform)} slates", ours, peers, as_good)


def uniform_rows(rng, items, size):
    model = prefs.HarmModel(directions(rng, items, 3), np.zeros(items, bool), size)
    count, ours = len(model.slates), partial(prefs.uniform_policy, model)
    peers = {"NumPy": lambda: np.full(count, 1 / count, np.float32)}
    yield Row("harm model", "eager", f"uniform {count} slates", ours, peers)


def rows(rng):
    for kind, *size in ("shared", 200, 3), ("shared", 100, 32), ("greedy", 20, 5), ("own", 100, 3):
        yield from population_rows(rng, kind, 50_000, *size)
    yield from population_rows(rng, "shared", 50_000, 100, 8)
    yield from sign_rows(rng)
    yield from user_rows(rng, 10_000, 5)
    for size in (200, 3), (2000, 12):
        yield from estimation_rows(rng, *size)
    yield from measure_rows(rng)
    for size in (30, 3), (300, 8):
        yield from steering_rows(rng, *size)
    yield from harm_rows(rng)
    yield from uniform_rows(rng, 100, 3)
