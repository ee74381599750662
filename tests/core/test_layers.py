"""The shape of the source: what imports what, and who may know of the hardware."""

import ast
import graphlib
import pathlib
import re
import subprocess
import sys

import pytest

import optx

ROOT = pathlib.Path(optx.__file__).parent
LAYERS = """
    _versions _stored _config _trees _arrays _compile _optax _core _schedules _rules _wrappers
    _smooth _inspect _carry_over _training _plot plot __init__ compat _check __main__
"""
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
    return {name: {*imports_of(x, modules)} & modules.keys() for name, x in modules.items()}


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
        return LAYERS.split().index([*module.split("."), "__init__"][1])

    assert not [(a, b) for a, imported in GRAPH.items() for b in imported if depth(b) > depth(a)]


def test_only_compat_imports_optax_and_nothing_the_insides_of_jax():
    imported = {name for k, x in MODULES.items() if k != "optx.compat" for name in imports_of(x)}
    assert "jax" in imported
    assert not [name for name in imported if re.match(r"optax\b|jax(lib)?\._", name)]
    assert not [name for name, source in MODULES.items() if "jax._src" in source]


def test_only_one_package_knows_of_jaxprs_and_primitives():
    knowing = {
        name
        for name, source in MODULES.items()
        if any(x.startswith(("jax.extend", "jax.interpreters")) for x in imports_of(source))
    }
    assert knowing and all(
        name.startswith("optx._compile.") for name in knowing - {"optx._versions"}
    )


def test_only_one_module_knows_of_versions():
    assert [name for name, x in MODULES.items() if "__version_info__" in x] == ["optx._versions"]


def test_the_basic_rules_run_without_that_package():
    code = """
import sys
sys.modules["optx._compile"] = None  # so that importing it fails
import jax, optx
rules = optx.sgd(0.1), optx.momentum(0.1), optx.adamw(0.1), optx.lookahead(), optx.ema()
tx = optx.skip_nonfinite(optx.chain(optx.clip_by_global_norm(1.0), *rules))
params = jax.numpy.ones(2)
for step in (tx.step, lambda g, p, s: tx.update(g, s, p)):
    jax.jit(step).lower(params, params, jax.eval_shape(tx.init, params))
print(optx.summary(tx, params))
"""
    assert b"lookahead" in subprocess.check_output([sys.executable, "-c", code])


def runs():
    """Every `run` that a link binds, with the module that defines it."""
    for name, source in MODULES.items():
        if name.startswith(("optx._core", "optx._rules", "optx._wrappers", "optx._smooth")):
            functions = (x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.FunctionDef))
            yield from ((name, x) for x in functions if x.name in ("run", "_run"))


def test_no_run_raises_or_reads_a_trait():
    assert len(list(runs())) > 15
    for name, function in runs():
        assert not any(isinstance(x, ast.Raise) for x in ast.walk(function)), name
        assert not re.search(r"Trait|_traits|_tags|\.having\(", ast.unparse(function)), name


@pytest.mark.parametrize("link", ["ema", "lookahead", "project"])
def test_a_link_that_lands_never_asks_which_exit_it_has(link):
    assert not re.search(r"is_exact|STEP|UPDATE", MODULES[f"optx._wrappers.{link}"])


def without_docstrings(source):
    """Code and comments. A docstring may tell the user what an option does on which hardware."""
    lines = source.splitlines()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            lines[node.lineno - 1 : node.end_lineno] = [""] * (node.end_lineno - node.lineno + 1)
    return "\n".join(lines)


@pytest.mark.parametrize("layer", ["_rules", "_wrappers", "_smooth"])
def test_no_rule_or_wrapper_names_a_platform_or_a_compiler(layer):
    sources = {name: text for name, text in MODULES.items() if name.startswith(f"optx.{layer}.")}
    assert sources and HARDWARE.search(
        without_docstrings(MODULES["optx._arrays.backends.dispatch"])
    )
    assert not [
        f"{name}:{number}: {line.strip()}"
        for name, source in sources.items()
        for number, line in enumerate(without_docstrings(source).splitlines(), 1)
        if HARDWARE.search(line)
    ]
