import pathlib
import re

import numpy as np
import pytest

import optx
from tests.versions import IS_OLD

ROOT = pathlib.Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
EXCERPT = re.compile(r"^```py\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES_WITH_CODE = [page for page in PAGES if BLOCK.search(page.read_text())]
FOR_NEW_JAX = {"devices.md", "memory.md", "training.md"}
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def test_no_code_escapes_these_tests():
    assert {"README.md", "guide.md"} <= {page.name for page in PAGES_WITH_CODE} and NOTEBOOKS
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


@pytest.mark.skipif(IS_OLD, reason="the page shows the interface of a newer Flax")
@pytest.mark.full  # the test above runs the same page, but does not compare the two runs
@pytest.mark.parametrize("library", range(3), ids=["linen", "nnx", "equinox"])
def test_a_resumed_run_ends_where_an_unbroken_one_does(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shared, *runs = BLOCK.findall((ROOT / "docs/training.md").read_text())
    names = {"__name__": "__main__"}
    exec(shared + runs[library], names)
    np.testing.assert_array_equal(names["logits"], names["train"]("unbroken.run", names["STEPS"]))

    # With every step already taken, the result can only have come from the checkpoint.
    names["batch"] = None
    np.testing.assert_array_equal(names["logits"], names["train"]("unbroken.run", names["STEPS"]))


def test_the_reference_lists_every_public_name():
    text = "".join(page.read_text() for page in (ROOT / "docs/api").glob("*.md"))
    listed = set(re.findall(r"^::: optx\.(\S+)", text, re.MULTILINE))
    listed |= set(re.findall(r"`optx\.([A-Z]\w+)`(?=,| \|)", text))  # type aliases, in a table
    assert listed == set(optx.__all__) - {"plot"} | {f"plot.{name}" for name in optx.plot.__all__}


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda p: p.name)
def test_notebooks_are_stored_with_clean_outputs(notebook):
    text = notebook.read_text()
    assert '"image/png"' in text and '"execution_count": null' not in text
    assert not re.search(r'"stderr"|"output_type": "error"|site-packages', text)
