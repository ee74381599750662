import pathlib
import re

import pytest

import optx
from tests.versions import IS_OLD

ROOT = pathlib.Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
EXCERPT = re.compile(r"^```py\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES_WITH_CODE = [page for page in PAGES if BLOCK.search(page.read_text())]
FOR_NEW_JAX = {"devices.md", "memory.md", "migrating.md", "recipes.md"}
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def test_no_code_escapes_these_tests():
    assert {"README.md", "index.md"} <= {page.name for page in PAGES_WITH_CODE} and NOTEBOOKS
    for page in PAGES:  # an indented block would not run
        text = EXCERPT.sub("", page.read_text())
        assert len(BLOCK.findall(text)) == len(re.findall(r"``` *py", text)), page.name


def test_a_block_marked_py_quotes_the_source():
    source = "".join(file.read_text() for file in (ROOT / "optx").rglob("*.py"))
    lines = [x for page in PAGES for b in EXCERPT.findall(page.read_text()) for x in b.splitlines()]
    assert lines and not [line for line in lines if line.strip() not in source]


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda p: p.name)
def test_the_code_on_a_page_runs_top_to_bottom(page, tmp_path, monkeypatch):
    if IS_OLD and page.name in FOR_NEW_JAX:
        pytest.skip("the page shows the interface of a newer JAX or Flax")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, str(page), "exec"), names)
    assert names["optx"] is optx


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    listed = set(re.findall(r"^::: optx\.(\S+)", text, re.MULTILINE))
    listed |= set(re.findall(r"`optx\.([A-Z]\w+)`(?=,| \|)", text))  # type aliases, in a table
    assert listed == set(optx.__all__) - {"plot"} | {f"plot.{name}" for name in optx.plot.__all__}


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda p: p.name)
def test_notebooks_are_stored_with_clean_outputs(notebook):
    text = notebook.read_text()
    assert '"image/png"' in text and '"execution_count": null' not in text
    assert not re.search(r'"stderr"|"output_type": "error"|site-packages', text)
