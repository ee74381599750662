"""How the tests themselves are laid out."""

import ast
import pathlib

TESTS = pathlib.Path(__file__).parent


def imported_names(file):
    """Every part of every dotted name that `file` imports."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in (getattr(node, "module", None) or "", *(x.name for x in node.names)):
                yield from name.split(".")


def test_no_file_imports_a_test_file():
    """What two test files share belongs in a helper module beside them."""
    test_files = {file.stem for file in TESTS.rglob("test_*.py")}
    imports = {(file, name) for file in TESTS.rglob("*.py") for name in imported_names(file)}
    assert test_files and not {(file, name) for file, name in imports if name in test_files}
