"""Read the docstrings of dataclass fields, which Python does not keep at run time."""

import ast
import inspect
import itertools
import textwrap


def get_field_docstrings(cls: type) -> dict[str, str]:
    """Return the docstring of each documented field of `cls` and its bases in this package."""
    docstrings = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("ota_jax."):
            (definition,) = ast.parse(textwrap.dedent(inspect.getsource(base))).body
            for statement, successor in itertools.pairwise(getattr(definition, "body", [])):
                match statement, successor:
                    case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                        docstrings[name] = " ".join(text.split())
    return docstrings
