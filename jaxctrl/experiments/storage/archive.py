"""One file: a zip of `header.json` and `.npy` arrays, which is whole or absent."""

import contextlib
import json
import os
import secrets
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxctrl.base.errors import InputError

UNFINISHED = ".partial"
_HEADER = "header.json"
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError


def as_path(path: Any, name: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"{name} must be a path, but is a {type(path).__name__}.")
    return Path(path).expanduser()


def is_key(array: Any) -> bool:
    """Whether it holds JAX's random keys, which NumPy cannot."""
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete and on the disk."""
    path = path.resolve()  # so that a link is written through
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}{UNFINISHED}")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_archive(path: Path, header: Any, arrays: Mapping[str, np.ndarray]) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header, allow_nan=False))
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                # The format has no bfloat16 or float8, so their bits are kept, to `view` later.
                bits = array.view(f"V{array.itemsize}") if array.dtype.isbuiltin == 2 else array
                np.lib.format.write_array(entry, bits, allow_pickle=False)


def read_archive(path: Path) -> tuple[Any, dict[str, np.ndarray]]:
    """The header and the arrays, whose checksums have been verified."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                header, arrays = json.loads(archive.read(_HEADER)), {}
                for name in filter(lambda name: name.endswith(".npy"), archive.namelist()):
                    with archive.open(name) as entry:
                        arrays[name[:-4]] = np.lib.format.read_array(entry, allow_pickle=False)
                        entry.read()  # the checksum is compared at the entry's end
                return header, arrays
        except _DAMAGE as error:
            raise InputError(
                f"{path} is cut short, damaged, or not a file of jaxctrl's ({error})."
            ) from None
