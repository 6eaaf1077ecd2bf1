"""Read back what `save` wrote."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxctrl.base.errors import InputError
from jaxctrl.experiments.storage import nodes
from jaxctrl.experiments.storage.archive import as_path, is_key, read_archive

Node = dict[str, Any]


def load(path: str | os.PathLike[str], *, like: PyTree = None, check_code: bool = True) -> Any:
    """Restore a saved value exactly. Nothing that the file names is imported or called.

    Args:
        path: a file from `save`, of this release or an earlier one.
        like: a value built the same way, which supplies the functions, optax transformations and
            classes of your own that no file holds. Its arrays are not used. Any part of it may be
            None or left out of a dict, to take that part from the file alone.
        check_code: whether the template's functions must have the names, and have captured the
            numbers, that the saved ones did. Their bodies and globals are never compared.

    Raises:
        InputError: the file is damaged, foreign or newer, needs a template, or does not match it.
    """
    source = as_path(path, "path")
    header, arrays = read_archive(source)
    if not isinstance(header, dict) or header.get("format") != nodes.FORMAT:
        raise InputError(f"{source} was not written by jaxctrl.save.")
    if header.get("version") != nodes.VERSION:
        raise InputError(
            f"{source} is in version {header.get('version')} of the format, but this jaxctrl reads "
            f"up to version {nodes.VERSION}. Upgrade jaxctrl."
        )
    try:
        return _Reader(source, arrays, check_code).decode(header["tree"], "value", like)
    except InputError:
        raise
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{source} has a damaged header ({error!r}).") from error


@dataclasses.dataclass
class _Reader:
    source: Path
    arrays: dict[str, np.ndarray]
    check_code: bool

    def decode(self, node: Node, path: str, like: Any) -> Any:
        if "parts" in node:
            return self._composite(node, path, like)
        value = self._leaf(node, path)
        if like is not None and _describe(value) != _describe(like):
            raise self._mismatch(path, _describe(value), _describe(like))
        return value

    def _leaf(self, node: Node, path: str) -> Any:
        if node["kind"] == "plain":
            return node["value"]
        if node["kind"] == "number":
            return {"float": float, "complex": complex}[node["type"]](node["value"])
        array = self.arrays[node["entry"]]
        if node["kind"] == "key":
            return jax.random.wrap_key_data(jnp.asarray(array), impl=node["impl"])
        array = array.view(node["dtype"]) if array.dtype.kind == "V" else array
        if node["home"] in ("numpy", "scalar"):
            return array if node["home"] == "numpy" else array[()]
        if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            raise InputError(
                f"{self.source} holds {path} in {array.dtype}, which JAX would now round. Call "
                'jax.config.update("jax_enable_x64", True) first.'
            )
        if node["home"] == "weak":  # as if made from a Python number, so it adopts any precision
            weak = jnp.full(array.shape, array.dtype.type(0).item()).at[...].set(array)
            return weak if weak.dtype == array.dtype else jnp.asarray(array)
        return jnp.asarray(array)

    def _composite(self, node: Node, path: str, like: Any) -> Any:
        kind, stored = node["kind"], dict(node["parts"])
        guides = {} if like is None else self._guides(node, path, like)
        if like is None and kind not in ("list", "tuple", "dict") and not node.get("package"):
            raise InputError(
                f"{self.source} cannot hold the code of {path}, a {node['class']}. Build the value "
                "again as you first did, and pass it as load(path, like=...)."
            )
        parts = {
            key: self.decode(part, nodes.path_to(path, kind, key), guides.get(key))
            for key, part in stored.items()
        }
        if kind == "record":
            return self._record(node, path, parts, like)
        if kind == "dict":
            return parts
        if kind == "pytree":
            return nodes.flatten_once(like)[1].unflatten(parts.values())
        return like if kind == "code" else {"list": list, "tuple": tuple}[kind](parts.values())

    def _guides(self, node: Node, path: str, like: Any) -> dict[Any, Any]:
        """The template's parts, if it is the same kind of thing."""
        (kind, guides), keys = nodes.take_apart(like), dict(node["parts"]).keys()
        is_code = kind == "code" and (callable(like) or nodes.package_of(type(like)))
        if kind != node["kind"] or not (is_code or type(like).__name__ == node["class"]):
            raise self._mismatch(path, f"a {node['class']}", _describe(like))
        fits = guides.keys() <= keys if kind == "dict" else guides.keys() == keys
        if kind != "record" and not fits:
            raise self._mismatch(path, f"the parts {list(keys)}", f"{list(guides)}")
        if "settings" in node and self.check_code:
            self._check_settings(node["settings"], nodes.settings_of(like), path)
        return guides

    def _check_settings(self, stored: Node, given: Node, path: str) -> None:
        if stored.keys() != given.keys():
            raise InputError(
                f"{path} in like is not the code that {self.source} was saved with: only one has "
                f"{sorted(stored.keys() ^ given.keys())[:4]}. If that code has only been renamed "
                "or upgraded, pass check_code=False."
            )
        for name, values in stored.items():
            if values != given[name]:
                raise self._mismatch(path, f"{name} of {', '.join(values)}", ", ".join(given[name]))

    def _record(self, node: Node, path: str, parts: dict[str, Any], like: Any) -> Any:
        """Set the fields directly: a constructor would compute them again, from other arguments."""
        named = nodes.classes_named(node["package"], node["class"])
        classes = named if like is None else {type(like)}
        fitting = [cls for cls in classes if [*_filled(cls, parts)] == nodes.field_names(cls)]
        if len(fitting) != 1:
            raise InputError(
                f"{self.source} holds {path} as a {node['class']} with the fields {list(parts)}, "
                f"but the classes of that name have {[*map(nodes.field_names, classes)]}. Load it "
                "with the code that saved it, or with a later jaxctrl."
            )
        cls, parts = fitting[0], _filled(fitting[0], parts)
        if issubclass(cls, tuple):
            return tuple.__new__(cls, parts.values())
        value = object.__new__(cls)
        for name, part in parts.items():
            object.__setattr__(value, name, part)
        for name in sorted(nodes.static_names(cls)) if like is not None else ():
            if parts[name] != getattr(like, name):
                raise self._mismatch(f"{path}.{name}", repr(parts[name]), repr(getattr(like, name)))
        return value

    def _mismatch(self, path: str, stored: str, given: str) -> InputError:
        return InputError(
            f"{self.source} does not match like: at {path} it has {stored}, but like has {given}. "
            "Build the template with the settings of what was saved."
        )


def _filled(cls: Any, parts: dict[str, Any]) -> dict[str, Any]:
    """The parts in the class's order. A field newer than the file takes its default."""
    if issubclass(cls, tuple):
        defaults = cls._field_defaults  # pyright: ignore[reportAttributeAccessIssue]
    else:
        fields = dataclasses.fields(cls)
        defaults = {x.name: x.default for x in fields if x.default is not dataclasses.MISSING}
    known = defaults | parts
    return {name: known[name] for name in nodes.field_names(cls) if name in known} | parts


def _describe(value: Any) -> str:
    """What a template's leaf must share with the file's. Training may have changed its dtype."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return f"{'keys' if is_key(value) else 'numbers'} of shape {value.shape}"
    return "numbers of shape ()" if isinstance(value, int | float) else f"a {type(value).__name__}"
