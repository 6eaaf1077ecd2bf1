"""Write systems, controllers and their states to a file."""

import os
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxctrl.base.errors import InputError, is_traced
from jaxctrl.experiments.storage import nodes
from jaxctrl.experiments.storage.archive import as_path, is_key, write_archive


def save(path: str | os.PathLike[str], value: PyTree) -> None:
    """Store a system, a controller, a state, a run, or lists, tuples and dicts of them.

    Arrays, keys and static fields are kept exactly. No code is stored: where the value holds a
    function, an optax transformation or a class of your own, `load` takes that from a template.
    An existing file is replaced only once the new one is complete.

    Raises:
        InputError: part of the value is neither data nor code, so it would be lost.
    """
    target, arrays = as_path(path, "save's first argument"), {}
    tree = _encode(value, "value", arrays, static=False)
    write_archive(target, {"format": nodes.FORMAT, "version": nodes.VERSION, "tree": tree}, arrays)


def _encode(value: Any, path: str, arrays: dict[str, np.ndarray], static: bool) -> dict[str, Any]:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _encode_array(value, path, arrays)
    if _is_plain(value):
        return {"kind": "plain", "value": value}
    if type(value) in (float, complex):  # JSON has no infinity
        return {"kind": "number", "type": type(value).__name__, "value": repr(value)}

    (kind, parts), cls = nodes.take_apart(value), type(value)
    node: dict[str, Any] = {"kind": kind, "class": cls.__name__}
    if kind == "code" and not (static or callable(value)):
        raise InputError(
            f"Cannot save {path}, a {cls.__name__}, which is not an array or a pytree of them. "
            "Save the arrays that it holds: a Driver's are its controller_state and t, and a "
            "Dataset has to_netcdf."
        )
    if not all(map(_is_plain, parts)):
        raise InputError(f"Cannot save {path}, whose keys are not all strings or integers.")
    if kind in ("code", "pytree"):
        node["settings"] = nodes.settings_of(value)
    if kind == "record":
        node["package"] = nodes.package_of(cls)
    fixed = nodes.static_names(cls)
    node["parts"] = [
        [key, _encode(part, nodes.path_to(path, kind, key), arrays, static or key in fixed)]
        for key, part in parts.items()
    ]
    return node


def _is_plain(value: Any) -> bool:
    return value is None or type(value) in (bool, int, str)


def _encode_array(value: Any, path: str, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    if is_traced(value):
        raise InputError("save cannot run under jit, vmap or grad. Save what they return.")
    if is_key(value):
        arrays[path] = np.asarray(jax.random.key_data(value))
        return {"kind": "key", "entry": path, "impl": str(jax.random.key_impl(value))}
    if value.dtype.hasobject or np.ma.isMaskedArray(value):
        raise InputError(f"Cannot save {path}, which holds objects or a mask. Make it numbers.")
    arrays[path] = np.asarray(value)
    if isinstance(value, jax.Array):
        home = "weak" if value.weak_type else "jax"
    else:
        home = "numpy" if isinstance(value, np.ndarray) else "scalar"
    return {"kind": "array", "entry": path, "dtype": str(value.dtype), "home": home}
