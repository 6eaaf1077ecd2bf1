"""Every example runs, with the assertions that it holds, and the manual cites only what exists."""

import ast
import doctest
import functools
import importlib.util
import json
import re
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot

import jaxctrl as jc
from tools import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WRITTEN = [page for page in PAGES if page != reference.PAGE]  # the reference repeats the doctests
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
FENCE = re.compile(r"^ *```(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)


def read(path):
    return path.read_text(encoding="utf-8")


def cells(notebook, kind):
    found = json.loads(read(notebook))["cells"]
    return ["".join(cell["source"]) for cell in found if cell["cell_type"] == kind]


def markdown(path):
    return "\n\n".join(cells(path, "markdown")) if path in NOTEBOOKS else read(path)


def examples(path):
    if path in NOTEBOOKS:
        return cells(path, "code")
    return [source for language, source in FENCE.findall(read(path)) if language == "python"]


def docstrings():
    """Read from the source, as doctest's own finder misses what Equinox and JAX have wrapped."""
    for path in sorted(ROOT.glob("jaxctrl/**/*.py")):
        for node in ast.walk(ast.parse(read(path))):
            if isinstance(node, ast.Module | reference.Definition) and ast.get_docstring(node):
                name = f"{path.stem}.{getattr(node, 'name', '__doc__')}"
                yield name, ast.get_docstring(node), path, node.body[0].lineno


DOCSTRINGS = list(docstrings())


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    """An example may write files and draw figures."""
    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.mark.parametrize("path", [*filter(examples, WRITTEN), *NOTEBOOKS], ids=lambda p: p.name)
def test_examples_run(path, elsewhere):
    namespace = {"__name__": "example"}
    for source in examples(path):
        exec(compile(source, path.name, "exec"), namespace)
    assert "jc" in namespace


@pytest.mark.parametrize(
    ("name", "text", "path", "line"),
    [pytest.param(*each, id=each[0]) for each in DOCSTRINGS if ">>>" in each[1]],
)
def test_a_docstrings_examples_run(name, text, path, line, elsewhere):
    given = {"jc": jc, "np": np, "jax": jax, "jnp": jnp}
    test = doctest.DocTestParser().get_doctest(text, given, name, str(path), line - 1)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    result = runner.run(test)
    assert not result.failed and result.attempted == text.count(">>> ")


def unfenced_calls(text):
    """Indented blocks that call the library. Equations do not."""
    names = "|".join(map(re.escape, reference.NAMES.values()))
    blocks = re.findall(r"(?:\n\n|Examples?:\n)((?:    .*\n?)+)", FENCE.sub("", text))
    calls = re.compile(rf"\bjc\.|(^ *|= )({names})\(", re.MULTILINE)
    return [block for block in blocks if calls.search(block) and ">>>" not in block]


def test_no_example_is_in_a_form_that_is_not_run():
    for path in WRITTEN:
        languages = {language for language, _ in FENCE.findall(read(path))}
        assert languages <= {"python", "sh"} and ">>>" not in read(path), path
        assert unfenced_calls(read(path)) == [], f"Put these in a python fence in {path}."
    for name, text, *_ in DOCSTRINGS:
        assert "```" not in text and unfenced_calls(text) == [], f"Use >>> in {name}."


def test_shell_commands_name_modules_and_extras_that_exist():
    text = "\n".join(map(markdown, PAGES + NOTEBOOKS))
    modules = set(re.findall(r"python -m ([\w.]*\w)", text))
    assert modules and [name for name in modules if not importlib.util.find_spec(name)] == []
    extras = ",".join(re.findall(r'pip install (?:-e )?"(?:\.|jaxctrl)\[(.*?)\]', text))
    project = tomllib.loads(read(ROOT / "pyproject.toml"))["project"]
    assert set(extras.split(",")) <= set(project["optional-dependencies"])


@functools.cache
def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", markdown(page)))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{file} has no heading for #{anchor}."


def test_the_readme_lists_every_page_and_notebook():
    paths = [path.relative_to(ROOT).as_posix() for path in PAGES[1:] + NOTEBOOKS]
    assert [path for path in paths if f"({path})" not in read(PAGES[0])] == []


def test_the_reference_is_up_to_date():
    is_current = reference.page() == read(reference.PAGE)  # pytest is slow to show the difference
    assert is_current, f"docs/reference.md is stale: {reference.RERUN}"


@pytest.mark.parametrize("page", ["choosing.md", "results.md"])
def test_cited_names_and_tests_exist(page):
    text = read(ROOT / "docs" / page)
    names = set(re.findall(r"`jc\.([\w.]+)", text))
    assert names and names - set(reference.NAMES.values()) == set()
    for test, file in re.findall(r"\[(test_\w+)\]\(\.\./(tests/\w+\.py)\)", text):
        assert f"\ndef {test}(" in read(ROOT / file), f"{file} has no {test}."
