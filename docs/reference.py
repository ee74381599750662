"""Adjusts what the API reference finds by importing optx."""

import griffe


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
            fields = (griffe.Parameter(name, kind=kind) for name in ("self", *_attributes(cls)))
            cls.del_member("__new__")
            init = griffe.Function("__init__", parameters=griffe.Parameters(*fields))
            cls.set_member("__init__", init)


def _attributes(cls):
    return griffe.visit("source", cls.filepath, cls.filepath.read_text())[cls.name].attributes
