"""Import a user's modules, when the user names them. A stored file never causes an import."""

import importlib
import sys
from types import ModuleType

from ota_jax.errors import InputError, require


def import_plugin(module_name: str) -> ModuleType:
    """Import an installed module, or one in the working directory."""
    require(
        all(map(str.isidentifier, module_name.split("."))),
        f"{module_name!r} is not a module name, such as my_package.my_module.",
    )
    if "" not in sys.path:
        sys.path.append("")
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(f"The module {module_name} cannot be imported: {error}.") from None


def import_object[T](reference: str, expected_class: type[T]) -> T:
    """Return the object of a `module:name` reference. A class or a function is called for it."""
    module_name, _, name = reference.partition(":")
    module = import_plugin(module_name)
    require(hasattr(module, name), f"The module {module_name} has no attribute {name!r}.")
    value = getattr(module, name)
    if not isinstance(value, expected_class) and callable(value):
        value = value()
    if not isinstance(value, expected_class):
        raise InputError(
            f"{reference} must be a {expected_class.__name__}, got {type(value).__name__}."
        )
    return value
