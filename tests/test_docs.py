"""The examples in the manual and the notebooks run, with the assertions that they hold."""

import json
import re
from pathlib import Path

import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(path):
    if path.suffix == ".md":
        return re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)
    cells = json.loads(path.read_text())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


@pytest.mark.parametrize(
    "path",
    [*filter(examples, PAGES), *sorted(ROOT.glob("notebooks/*.ipynb"))],
    ids=lambda p: p.name,
)
def test_examples_run(path, monkeypatch, tmp_path, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(lambda: pyplot.close("all"))
    pyplot.switch_backend("agg")
    namespace = {"__name__": "example"}
    for source in examples(path):
        exec(compile(source, path.name, "exec"), namespace)
    assert "jc" in namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
