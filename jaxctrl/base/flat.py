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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Joined:
    """A tree's small arrays as one vector a dtype, since a call pays for each array."""

    vectors: dict[str, Array]
    rest: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "Joined":
        flat, places = Flat.of(tree), []
        pieces: dict[str, list[Array]] = {}
        for array in map(jnp.asarray, flat.arrays):
            group = str(array.dtype if array.size <= _WORTH_COPYING else len(places))
            kin = pieces.setdefault(group, [])
            places.append((group, sum(map(len, kin)), array.shape))
            kin.append(array.ravel())
        vectors = {group: jnp.concatenate(kin) for group, kin in pieces.items()}
        return cls(vectors, _interned((flat.rest, tuple(places))))

    def tree(self) -> Any:
        rest, places = self.rest
        arrays = (
            self.vectors[k][at : at + math.prod(shape)].reshape(shape) for k, at, shape in places
        )
        return Flat(tuple(arrays), rest).tree()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a structure would hold copies of Equinox's sentinels, and be broken.
        return Joined.of, (self.tree(),)


@functools.lru_cache(maxsize=256)
def _interned(value: Any) -> Any:
    """The first value that equalled this one, which `jit` then recognises without comparing."""
    return value
