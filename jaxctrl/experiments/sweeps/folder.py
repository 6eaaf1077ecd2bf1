"""A folder of finished chunks, from which a sweep resumes."""

import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxctrl.base.errors import InputError
from jaxctrl.experiments.storage.archive import UNFINISHED, read_archive, replacing, write_archive
from jaxctrl.experiments.sweeps.blocks import Block
from jaxctrl.experiments.sweeps.chunks import Chunk, Outputs
from jaxctrl.experiments.sweeps.grid import Axis
from jaxctrl.experiments.sweeps.program import digest

_MANIFEST = "sweep.json"
_FORMAT = "jaxctrl sweep 1"


def identity(axes: list[Axis], blocks: list[Block]) -> dict[str, str]:
    """Everything that decides a sweep's results. Chunks and devices do not."""
    grid = [
        (a.name, a.labels, [(g.positions, [x.rows for x in g.columns]) for g in a.groups])
        for a in axes
    ]
    programs = [([g.positions[0] for g in block.groups], block.program.digest) for block in blocks]
    return {"format": _FORMAT, "grid": digest(grid), "function": digest(programs)}


class Folder:
    """Claims a folder for one sweep, or refuses it unchanged if it holds another."""

    def __init__(self, path: Path, axes: list[Axis], identity: dict[str, str]):
        # Chunks carry the sweep's mark, so that another's are never read, whatever was copied in.
        self._path, self._prefix = path, f"chunk-{digest(identity)[:12]}"
        sizes = {axis.name: len(axis.labels) for axis in axes}
        manifest = path / _MANIFEST
        if path.exists() and not path.is_dir():
            raise InputError(f"folder must be a folder, but {path} is a file.")
        if not manifest.exists():
            with replacing(manifest) as file:
                file.write(json.dumps(identity | {"axes": sizes, "jax": jax.__version__}).encode())
        if difference := _difference(manifest, identity):
            raise InputError(
                f"{path} holds a different sweep: {difference}. Choose another folder, or delete "
                "this one to start again."
            )

    def finished(self, blocks: list[Block]) -> Iterator[tuple[Chunk, Outputs]]:
        for path in self._path.iterdir():
            if not (named := re.fullmatch(rf"{self._prefix}-(\d+)-(\d+)-(\d+)\.npz", path.name)):
                continue
            try:
                _, arrays = read_archive(path)
            except InputError as error:
                warnings.warn(f"{error} Its runs will be computed again.", stacklevel=4)
                continue
            block, start, stop = map(int, named.groups())
            expected = blocks[block].program.outputs
            outputs = {name: arrays[name].view(x.dtype) for name, x in expected.items()}
            yield Chunk(block, range(start, stop)), outputs

    def write(self, chunk: Chunk, outputs: Outputs) -> None:
        name = f"{self._prefix}-{chunk.block}-{chunk.runs.start}-{chunk.runs.stop}.npz"
        write_archive(self._path / name, {"format": _FORMAT}, outputs)

    def tidy(self) -> None:
        """Remove the drafts that a killed process left."""
        for draft in self._path.glob(f"{self._prefix}-*{UNFINISHED}"):
            draft.unlink(missing_ok=True)


def _difference(manifest: Path, identity: dict[str, str]) -> str | None:
    try:
        held = json.loads(manifest.read_bytes())
        same = {key: held[key] == value for key, value in identity.items()}
        sizes, version = held["axes"], held["jax"]
    except (KeyError, TypeError, ValueError):
        return f"its {_MANIFEST} is damaged or not jaxctrl's"
    if not same["format"]:
        return f"it is in the format {held['format']!r}"
    if not same["grid"]:
        return f"the axes or their values have changed from its grid of {sizes}"
    if not same["function"]:
        since = "" if version == jax.__version__ else f", or JAX has since version {version}"
        return f"the function, the data that it reads or a setting of JAX has changed{since}"
    return None
