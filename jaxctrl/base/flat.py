"""Pytrees in a form that enters and leaves a compiled call in a microsecond or two."""

import dataclasses
import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat:
    """A tree's arrays in a plain tuple. Its structure and other leaves are one static value."""

    arrays: tuple[Any, ...]
    rest: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "Flat":
        leaves, structure = jax.tree.flatten(tree)
        others = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
        return cls(tuple(filter(eqx.is_array, leaves)), _interned((structure, others)))

    def tree(self) -> Any:
        (structure, others), arrays = self.rest, iter(self.arrays)
        return jax.tree.unflatten(structure, [next(arrays) if x is None else x for x in others])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Joined:
    """A tree of arrays as one vector for each dtype, since each result of a call takes time."""

    vectors: dict[str, Array]
    rest: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "Joined":
        leaves, structure = jax.tree.flatten(tree)
        pieces: dict[str, list[Array]] = {}
        places = {}
        for identity, leaf in {id(leaf): jnp.asarray(leaf) for leaf in leaves}.items():
            kin = pieces.setdefault(str(leaf.dtype), [])
            places[identity] = str(leaf.dtype), sum(map(len, kin)), leaf.shape
            kin.append(leaf.ravel())
        vectors = {dtype: jnp.concatenate(kin) for dtype, kin in pieces.items()}
        return cls(vectors, _interned((structure, tuple(places[id(leaf)] for leaf in leaves))))

    def tree(self) -> Any:
        structure, places = self.rest
        leaves = [
            self.vectors[k][at : at + math.prod(shape)].reshape(shape) for k, at, shape in places
        ]
        return jax.tree.unflatten(structure, leaves)


@functools.lru_cache(maxsize=256)
def _interned(value: Any) -> Any:
    """The first value that equalled this one, which `jit` then recognises without comparing."""
    return value
