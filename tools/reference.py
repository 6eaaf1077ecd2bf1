"""`python -m tools.reference` writes docs/reference.md from the docstrings.

The package says which names are public. All else is read from their source, since each version of
Python and JAX prints annotations in its own way.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jaxctrl

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
RERUN = "run `python -m tools.reference`."
HEAD = """# Reference

Every public name, after `import jaxctrl as jc`. A method that a class takes from its protocol is
listed once, with the protocol. Examples also use `np`, `jax` and `jnp`.
`python -m tools.reference` writes this page from the docstrings."""

# A name belongs to the topic with the longest prefix of the module that defines it.
TOPICS = {
    "Rollouts": "core",
    "Systems": "core.system models",
    "Costs": "core.cost models.costs",
    "Disturbances": "core.disturbance models.disturbances models.noise",
    "Online control": "controllers.online controllers.disturbance_action",
    "Regret": "analysis.hindsight analysis.regret",
    "Classical control": "controllers",
    "Nonlinear control": "controllers.operating_point controllers.trajectory",
    "Design by gradient": "analysis.training analysis.worst_case controllers.module",
    "Analysis": "analysis",
    "Matrix equations": "linalg",
    "Kalman filtering": "estimation",
    "Identification": "identification analysis.distance controllers.adaptive controllers.robust",
    "Observer effects": "analysis.two_step controllers.planner controllers.separation",
    "Preference dynamics": "preferences",
    "Sweeps and saving": "experiments",
    "Plots": "experiments.plots",
    "Errors": "base.errors",
}
ITEMISED = "Args", "Attributes", "Raises"

Definition = ast.ClassDef | ast.FunctionDef


def public(namespace: ModuleType = jaxctrl, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each public function and class, with its name under `jc`."""
    for name in namespace.__all__:
        value = getattr(namespace, name)
        if inspect.ismodule(value):
            yield from public(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


NAMES = {value: name for name, value in public()}


def topic(value: Any) -> str:
    """The topic of a public function or class."""
    found = {
        prefix: title
        for title, prefixes in TOPICS.items()
        for prefix in prefixes.split()
        if f"{value.__module__}.".startswith(f"jaxctrl.{prefix}.")
    }
    if not found:
        raise LookupError(f"{NAMES[value]} has no topic. Add its module to TOPICS, then {RERUN}")
    return found[max(found, key=len)]


@functools.cache
def _definitions(module: Any) -> dict[str, Definition]:
    body = ast.parse(inspect.getsource(module)).body
    return {node.name: node for node in body if isinstance(node, Definition)}


def definition(value: Any) -> Definition:
    """The source of a function or class, whatever has wrapped it since."""
    return _definitions(inspect.getmodule(value))[value.__name__]


def _lineage(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base.__module__.startswith("jaxctrl.")]


def _functions(classes: list[type]) -> dict[str, ast.FunctionDef]:
    """What these classes define, the first of them taking precedence."""
    nodes = (node for cls in reversed(classes) for node in definition(cls).body)
    return {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}


def _methods(cls: type) -> Iterator[ast.FunctionDef]:
    """The public methods and properties that no public base class has already explained."""
    base = next((base for base in _lineage(cls)[1:] if base in NAMES), object)
    own = [each for each in _lineage(cls) if each not in base.__mro__]
    for name, node in _functions(own).items():
        is_news = ast.get_docstring(node) or name not in dir(base)
        if is_news and (name == "__call__" or not name.startswith("_")):
            yield node


def _parameters(function: ast.FunctionDef) -> str:
    return re.sub(r"^(self|cls)(, |$)", "", ast.unparse(function.args))


def _constructor(cls: type) -> str:
    if init := _functions(_lineage(cls)).get("__init__"):
        return _parameters(init)
    nodes = (node for base in reversed(_lineage(cls)) for node in definition(base).body)
    fields = {ast.unparse(node.target): node for node in nodes if isinstance(node, ast.AnnAssign)}
    given = inspect.signature(cls).parameters if fields else {}
    return ", ".join(
        f"{name}: {ast.unparse(fields[name].annotation)}"
        + ("" if parameter.default is parameter.empty else f"={parameter.default!r}")
        for name, parameter in given.items()
        if not name.startswith("_")
    )


def _signature(name: str, function: ast.FunctionDef) -> str:
    result = ast.unparse(function.returns) if function.returns else "Any"
    if any("property" in ast.unparse(decorator) for decorator in function.decorator_list):
        return f"{name}: {result}"
    return f"{name}({_parameters(function)}) -> {result}"


def _shown(signature: str) -> str:
    """A signature without `Any`, which says nothing, broken only between its parameters."""
    pieces = re.split(r", (?![^\[]*\])", re.sub(r"(:| ->| \|) Any\b(?! \|)", "", signature))
    unbroken = ", ".join(piece.replace(" ", "\0") for piece in pieces)
    lines = textwrap.wrap(unbroken, 100, subsequent_indent="    ", break_long_words=False)
    return _fenced("\n".join(lines).replace("\0", " "))


def _fenced(text: str, language: str = "text") -> str:
    return f"```{language}\n{text}\n```"


def docstring(node: Definition) -> str:
    """As written. `cleandoc` would take an equation that ends a docstring for prose."""
    text = ast.get_docstring(node, clean=False) or ""
    return re.sub(rf"\n {{0,{node.col_offset + 4}}}", "\n", text).strip()


def _markdown(text: str) -> Iterator[str]:
    """The paragraphs of a docstring in Google's style."""
    for block in filter(None, re.split(r"\n\n(?=\S)", text)):
        if section := re.fullmatch(r"(\w+):\n( .*)", block, re.DOTALL):
            title, body = section[1], textwrap.dedent(section[2])
            yield f"**{title}**"
            if title in ITEMISED:
                yield re.sub(r"^(\S.*?):(?=\s)", r"- `\1`:", body, flags=re.MULTILINE)
            else:
                yield from _markdown(body)
            continue
        for part in block.split("\n\n"):
            prose, prompt, example = textwrap.dedent(part).partition(">>>")
            if prose:
                yield _fenced(prose) if part.startswith(" ") else prose.rstrip()
            if prompt:
                yield _fenced(prompt + example, "pycon")


def _link(value: Any) -> str:
    return f"[`{NAMES[value]}`](#jc{NAMES[value].replace('.', '').lower()})"


def _entry(value: Any) -> Iterator[str]:
    name, node = NAMES[value], definition(value)
    if not docstring(node):
        raise LookupError(f"{name} is public, and has no docstring. Write one, then {RERUN}")
    yield f"### jc.{name}"
    if isinstance(node, ast.FunctionDef):
        yield _shown(_signature(node.name, node))
        yield from _markdown(docstring(node))
        return
    if parameters := _constructor(value):
        yield _shown(f"{node.name}({parameters})")
    yield from _markdown(docstring(node))
    if bases := [base for base in value.__mro__[1:] if base in NAMES]:
        yield f"A subclass of {_link(bases[0])}."
    for method in _methods(value):
        yield _shown(_signature(f"{node.name}.{method.name}", method))
        yield from _markdown(docstring(method))


def page() -> str:
    """The whole reference."""
    topics = {title: [] for title in TOPICS}
    for value in sorted(NAMES, key=lambda value: ("." in NAMES[value], NAMES[value].lower())):
        topics[topic(value)].append(value)
    rows = (f"| {title} | {', '.join(map(_link, values))} |" for title, values in topics.items())
    paragraphs = [HEAD, "\n".join(["| topic | names |", "|---|---|", *rows])]
    for title, values in topics.items():
        paragraphs += [f"## {title}", *(part for value in values for part in _entry(value))]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
