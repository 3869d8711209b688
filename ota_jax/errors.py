"""Exceptions, and validation of user input."""

import dataclasses
import difflib
import typing
from collections.abc import Mapping
from typing import Any, Literal


class InputError(ValueError):
    """A file, name or setting is invalid. The message is one line that names the cause."""


class TrainingInterrupted(Exception):
    """A signal ended a run early. It has been saved, and the same call resumes it."""


def require(condition: object, message: str) -> None:
    """Raise `InputError` unless the condition holds."""
    if not condition:
        raise InputError(message)


def require_positive(settings: object, *names: str) -> None:
    """Raise `InputError` if one of the named fields is a Python number that is not positive."""
    for name in names:
        value = getattr(settings, name)
        require(
            not isinstance(value, int | float) or value > 0,
            f"{type(settings).__name__}: {name} must be above 0, got {value}.",
        )


def validate_choices(settings: Any) -> None:
    """Raise `InputError` if a dataclass field has a value outside its `Literal` annotation."""
    for field in dataclasses.fields(settings):
        hint: Any = getattr(field.type, "__value__", field.type)  # Resolves a `type` alias.
        if typing.get_origin(hint) is Literal:
            choices = dict.fromkeys(map(str, typing.get_args(hint)))
            lookup_choice(
                f"{type(settings).__name__}.{field.name}",
                str(getattr(settings, field.name)),
                choices,
            )


def lookup_choice[T](description: str, name: str, choices: Mapping[str, T]) -> T:
    """Return `choices[name]`, or raise `InputError` with the closest valid name."""
    if name in choices:
        return choices[name]
    matches = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    raise InputError(f"Unknown {description} {name!r}.{hint} Choose from: {', '.join(choices)}.")
