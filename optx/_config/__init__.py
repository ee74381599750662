"""Makes a transformation, a schedule or a mask an immutable value, defined by its arguments.

- `arguments` has the argument types, each of which carries its own check.
- `base` has `Config`, which runs those checks and supplies equality, hashing and pickling.
- `display` lays a `Config` out as text or HTML.
"""
