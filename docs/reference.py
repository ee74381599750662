"""Adjusts what the API reference finds by importing optx."""

import ast
import pathlib
import sys

import griffe

import optx

# For the sake of pickles, optx hides where each function is defined. griffe has to know.
for path, module in list(sys.modules.items()):
    if path.startswith(f"{optx.__name__}.") and module.__spec__:
        for node in ast.parse(pathlib.Path(module.__file__).read_text()).body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name in vars(module):
                vars(module)[node.name].__module__ = path


class Reference(griffe.Extension):
    def on_function_instance(self, *, func, **_):
        """Drops annotations, which spell out each argument's checks at length."""
        for parameter in func.parameters:
            parameter.annotation = None

    def on_class_members(self, *, cls, **_):
        """Reads from the source what an import loses."""
        if cls.name == "RuleHooks":  # the docstrings of its attributes
            for name, attribute in _attributes(cls).items():
                cls.set_member(name, attribute)
        elif cls.name == "Rows":  # a named tuple's constructor, which is in no module
            kind = griffe.ParameterKind.positional_or_keyword
            fields = (griffe.Parameter(name, kind=kind) for name in ("self", *optx.Rows._fields))
            cls.del_member("__new__")
            init = griffe.Function("__init__", parameters=griffe.Parameters(*fields))
            cls.set_member("__init__", init)


def _attributes(cls):
    return griffe.visit("source", cls.filepath, cls.filepath.read_text())[cls.name].attributes
