"""Pytrees in a form that enters and leaves a compiled call in a microsecond or two."""

import dataclasses
import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

_WORTH_COPYING = 2**13


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat:
    """A tree's arrays in a plain tuple. Its structure and other leaves are one static value."""

    arrays: tuple[Any, ...]
    rest: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "Flat":
        leaves, structure = jax.tree.flatten(tree)
        # With its type, as 1 equals 1.0 and True.
        others = tuple(None if eqx.is_array(leaf) else (type(leaf), leaf) for leaf in leaves)
        arrays = tuple(leaf for leaf, other in zip(leaves, others, strict=True) if other is None)
        return cls(arrays, (structure, others))

    def tree(self) -> Any:
        (structure, others), arrays = self.rest, iter(self.arrays)
        return jax.tree.unflatten(structure, [next(arrays) if x is None else x[1] for x in others])


@dataclasses.dataclass(frozen=True, eq=False)
class _Layout:
    """Where a tree's arrays lie. Equal ones are one object, which `jit` knows without comparing."""

    rest: Any
    places: tuple[tuple[int, int, tuple[int, ...]], ...]  # a vector, a start in it, and a shape


_layout = functools.lru_cache(maxsize=256)(_Layout)

# One entry. A class would take longer, as JAX calls Python to rebuild one.
Joined = dict[_Layout, tuple[Array, ...]]


def join(tree: Any) -> Joined:
    """A tree's small arrays as one vector a dtype, since a call pays for each array."""
    flat, places = Flat.of(tree), []
    pieces: dict[Any, list[Array]] = {}
    for array in map(jnp.asarray, flat.arrays):
        group = str(array.dtype) if array.size <= _WORTH_COPYING else len(places)
        kin = pieces.setdefault(group, [])
        places.append((list(pieces).index(group), sum(map(len, kin)), array.shape))
        kin.append(array.ravel())
    return {_layout(flat.rest, tuple(places)): tuple(map(jnp.concatenate, pieces.values()))}


def unjoin(joined: Joined) -> Any:
    """The tree that was joined."""
    [(layout, vectors)] = joined.items()
    arrays = (
        vectors[k][at : at + math.prod(shape)].reshape(shape) for k, at, shape in layout.places
    )
    return Flat(tuple(arrays), layout.rest).tree()
