"""Compact `repr` text for results."""

import jax
import numpy as np
from jax import Array


def format_fields(result: object, *field_names: str) -> str:
    """Return a one-line `repr` with the named fields. Tracers show only their shapes."""
    fields = (f"{name}={_format_value(getattr(result, name))}" for name in field_names)
    return f"{type(result).__name__}({', '.join(fields)})"


def _format_value(value: object) -> str:
    if isinstance(value, jax.core.Tracer) or not isinstance(value, Array | np.ndarray):
        text = str(value)
    else:
        text = np.array2string(
            np.asarray(value), max_line_width=10_000, precision=3, separator=", ", threshold=24
        )
    return " ".join(text.split())
