"""The protocol of a cost, and the ways to combine, wrap and reveal costs."""

import abc
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxctrl.base.checks import as_positive, is_listed_array, with_shape
from jaxctrl.base.errors import InputError, explained
from jaxctrl.base.schedules import shortest
from jaxctrl.base.tracing import as_pytree_function
from jaxctrl.core.system import Action, State, Time

Scalar = Float[Array, ""]


class Cost(eqx.Module):
    """A cost per step. Costs add to each other and to functions, and scale by numbers."""

    @abc.abstractmethod
    def __call__(self, x: State, u: Action, t: Time) -> Scalar: ...

    def at_end(self, x: State, t: Time) -> Scalar:
        """The terminal cost."""
        return jnp.zeros((), x.dtype)

    @property
    def steps(self) -> int | None:
        """How many steps its data cover, if it varies in time."""
        return None

    @property
    def has_target(self) -> bool:
        """Whether it was given a reference or bounds, so the origin need not be its minimum."""
        return False

    @property
    def on_outputs(self) -> bool:
        """Whether its first argument is the observation, and not the state."""
        return False

    def quadratic_weights(self, t: Time | None = None) -> Float[Array, "n+m n+m"] | None:
        """`[[Q, S], [S', R]]` at step t, or averaged over time, if the cost is quadratic."""
        return None

    def stand_in(self, n: int, m: int) -> "Cost | None":
        """A quadratic cost with the same reference and like weights, where those are known."""
        return None

    def __add__(self, other: Any) -> "Cost":
        other = as_any_cost(other)
        if other.on_outputs != self.on_outputs:
            raise InputError(
                "A cost on outputs cannot be added to one on states. Add them inside OutputCost."
            )
        return WeightedSum((self, other), (1.0, 1.0))

    def __radd__(self, other: Any) -> "Cost":
        return self if isinstance(other, int) and other == 0 else self + other  # for `sum`

    def __mul__(self, factor: Any) -> "Cost":
        return WeightedSum((self,), (as_positive(factor, "A cost's factor", or_zero=True),))

    __rmul__ = __mul__
    __array_ufunc__ = None  # so that a NumPy number defers to the methods above


class WeightedSum(Cost):
    """What `+` and `*` make of costs."""

    terms: tuple[Cost, ...]
    factors: tuple[Scalar | float, ...]

    def _combine(self, values: Iterable[Array]) -> Array:
        scaled = [factor * value for factor, value in zip(self.factors, values, strict=True)]
        return sum(scaled[1:], scaled[0])

    def __call__(self, x: State, u: Action, t: Time) -> Scalar:
        return self._combine(term(x, u, t) for term in self.terms)

    def at_end(self, x: State, t: Time) -> Scalar:
        return self._combine(term.at_end(x, t) for term in self.terms)

    @property
    def steps(self) -> int | None:
        return shortest(term.steps for term in self.terms)

    @property
    def has_target(self) -> bool:
        return any(term.has_target for term in self.terms)

    @property
    def on_outputs(self) -> bool:
        return self.terms[0].on_outputs

    def quadratic_weights(self, t: Time | None = None) -> Float[Array, "n+m n+m"] | None:
        weights = [W for term in self.terms if (W := term.quadratic_weights(t)) is not None]
        return self._combine(weights) if len(weights) == len(self.terms) else None

    def stand_in(self, n: int, m: int) -> Cost | None:
        pairs = zip((term.stand_in(n, m) for term in self.terms), self.factors, strict=True)
        known = [pair for pair in pairs if pair[0] is not None]
        return WeightedSum(*zip(*known, strict=True)) if known else None


class CostView(Cost):
    """The base of costs that are another cost, read in another way."""

    cost: Cost

    def __call__(self, x: State, u: Action, t: Time) -> Scalar:
        return self.cost(x, u, t)

    def at_end(self, x: State, t: Time) -> Scalar:
        return self.cost.at_end(x, t)

    @property
    def steps(self) -> int | None:
        return self.cost.steps

    @property
    def has_target(self) -> bool:
        return self.cost.has_target

    @property
    def on_outputs(self) -> bool:
        return self.cost.on_outputs

    def quadratic_weights(self, t: Time | None = None) -> Float[Array, "n+m n+m"] | None:
        return self.cost.quadratic_weights(t)

    def stand_in(self, n: int, m: int) -> Cost | None:
        return self.cost.stand_in(n, m)


class OutputCost(CostView):
    """The same cost, charged on the observation and the action: `cost(y, u, t)`.

    The observation is the one that the controller gets, sensor noise included. A terminal cost is
    charged on the observation of the last state, under no action.
    """

    def __init__(self, cost: Any):
        self.cost = as_any_cost(cost)

    @property
    def on_outputs(self) -> bool:
        return True


class FunctionCost(Cost):
    """A user's function of (x, u, t), held to returning one number."""

    function: Callable[[State, Action, Time], Any]

    def __call__(self, x: State, u: Action, t: Time) -> Scalar:
        with explained(
            "The cost function failed. It must take (x, u, t), which are all traced: use "
            "jax.numpy, and jnp.asarray on any array that t indexes."
        ):
            value = jnp.asarray(self.function(x, u, t), x.dtype)
        return with_shape(value, "The cost's value", (), (1,)).reshape(())


class AdversarialCost(eqx.Module):
    """Costs that an adversary picks from a family, one step at a time.

    At step t, `theta = choose(theta, x, u, t)` sees the state, the action and the adversary's
    own last choice, and the controller pays `loss(x, u, theta)`. It is told that function only
    after acting.

    Args:
        loss: the family, convex in (x, u).
        choose: the adversary. `theta` is any pytree, so it can carry a memory or a random key.
        initial: the `theta` that the first choice sees.
        on_outputs: charge `loss(y, u, theta)`, on the observation.
    """

    loss: Callable[[State, Action, Any], Any]
    choose: Callable[[Any, State, Action, Time], PyTree]
    initial: PyTree
    on_outputs: bool = eqx.field(static=True)

    def __init__(
        self,
        loss: Callable[..., Any],
        choose: Callable[..., Any],
        initial: Any,
        *,
        on_outputs: bool = False,
    ):
        self.on_outputs = bool(on_outputs)
        self.loss = as_pytree_function(loss, "loss")
        self.choose = as_pytree_function(choose, "choose")
        self.initial = jax.tree.map(jnp.asarray, initial, is_leaf=is_listed_array)

    def chosen(self, theta: PyTree) -> Cost:
        """The cost for one choice."""
        cost = as_cost(jax.tree_util.Partial(_at_choice, self.loss, theta))
        return OutputCost(cost) if self.on_outputs else cost

    def replay(self, thetas: PyTree) -> Cost:
        """The fixed sequence of costs that a run met, from its `cost_parameters`."""
        return _Replay(self, thetas)


def _at_choice(loss: Callable[..., Any], theta: PyTree, x: State, u: Action, t: Time) -> Any:
    return loss(x, u, theta)


class _Replay(Cost):
    family: AdversarialCost
    thetas: PyTree

    def __call__(self, x: State, u: Action, t: Time) -> Scalar:
        theta = jax.tree.map(lambda series: jnp.asarray(series)[t], self.thetas)
        return self.family.chosen(theta)(x, u, t)

    @property
    def steps(self) -> int:
        return len(jax.tree.leaves(self.thetas)[0])

    @property
    def on_outputs(self) -> bool:
        return self.family.on_outputs


def as_cost(cost: Any) -> Cost:
    """Accept any function of (x, u, t) as a cost on the state and the action."""
    if (cost := as_any_cost(cost)).on_outputs:
        raise InputError("This needs a cost on the state, but was given an OutputCost.")
    return cost


def as_any_cost(cost: Any) -> Cost:
    """`as_cost`, where a cost on outputs will do too."""
    if isinstance(cost, AdversarialCost):
        raise InputError(
            "An AdversarialCost is revealed step by step, so it cannot be used here. Add fixed "
            "terms inside its loss, or pass cost.replay(run.cost_parameters)."
        )
    return cost if isinstance(cost, Cost) else FunctionCost(as_pytree_function(cost, "cost"))


def beside(point: Float[Array, " size"]) -> Float[Array, " size"]:
    """A point within rounding of this one that is off any kink there, such as a norm's at zero."""
    info = jnp.finfo(point.dtype)
    uneven = 2 * jnp.sqrt(jnp.arange(2, len(point) + 2, dtype=point.dtype))
    return point + jax.lax.stop_gradient(uneven * (info.eps * point + 2 * info.tiny**0.5))


def least_slope(slopes: Float[Array, "2 size"]) -> Float[Array, " size"]:
    """The subgradient nearest zero at a point, from the slopes just to either side of it."""
    return jnp.clip(0, jnp.minimum(*slopes), jnp.maximum(*slopes))
