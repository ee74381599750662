"""The shape of the source: what imports what, and who may know of the hardware."""

import ast
import graphlib
import pathlib
import re

import pytest

import optx

ROOT = pathlib.Path(optx.__file__).parent
LAYERS = ["_core", "_schedules", "_rules", "_native", "_wrappers", "_compat", "_inspect"]
LAYERS += ["_training", "_plot", "plot"]
HARDWARE = re.compile(
    r"(?<![a-z])(cpu|gpu|tpu|cuda|rocm|nvidia|xla|llvm|mosaic|triton|cublas|cusolver|lapack)s?"
    r"(?![a-z])|default_backend|platform_dependent|\.platform\b|device_kind|optimization_barrier",
    re.IGNORECASE,
)


def read_modules(root):
    """The source of each module of a package, by its dotted name."""
    return {
        ".".join(file.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): (
            file.read_text()
        )
        for file in root.rglob("*.py")
    }


def imports_of(source, modules=()):
    """Every module that `source` imports, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape these tests"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in modules else node.module


def import_graph(modules):
    return {name: set(imports_of(text, modules)) & modules.keys() for name, text in modules.items()}


def assert_acyclic(graph):
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()


MODULES = read_modules(ROOT)
GRAPH = import_graph(MODULES)


def test_no_modules_import_each_other():
    assert_acyclic(GRAPH)


@pytest.mark.parametrize(
    "closing", ["import p.f.a", "from p.f import a", "def late():\n    from p.f.a import x"]
)
def test_a_cycle_inside_a_folder_would_be_seen(closing):
    modules = {"p.f": "", "p.f.a": "from p.f.b import y", "p.f.b": closing}
    with pytest.raises(graphlib.CycleError):
        assert_acyclic(import_graph(modules))


def test_imports_between_layers_point_one_way():
    def depth(module):
        return len(LAYERS) if module == "optx" else LAYERS.index(module.split(".")[1])

    assert not [(a, b) for a, imported in GRAPH.items() for b in imported if depth(b) > depth(a)]


def test_nothing_imports_optax_or_the_insides_of_jax():
    imported = {name for source in MODULES.values() for name in imports_of(source)}
    assert "jax" in imported
    assert not [name for name in imported if re.match(r"optax\b|jax(lib)?\._", name)]
    assert not [name for name, source in MODULES.items() if "jax._src" in source]


def without_docstrings(source):
    """Code and comments. A docstring may tell the user what an option does on which hardware."""
    lines = source.splitlines()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            lines[node.lineno - 1 : node.end_lineno] = [""] * (node.end_lineno - node.lineno + 1)
    return "\n".join(lines)


@pytest.mark.parametrize("layer", ["_rules", "_wrappers"])
def test_no_rule_or_wrapper_names_a_platform_or_a_compiler(layer):
    sources = {name: text for name, text in MODULES.items() if name.startswith(f"optx.{layer}.")}
    assert sources and HARDWARE.search(without_docstrings(MODULES["optx._arrays.backends.dispatch"]))
    assert not [
        f"{name}:{number}: {line.strip()}"
        for name, source in sources.items()
        for number, line in enumerate(without_docstrings(source).splitlines(), 1)
        if HARDWARE.search(line)
    ]
