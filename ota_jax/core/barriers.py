"""Control over what XLA fuses."""

import jax


def materialize_on_cpu[T](values: T) -> T:
    """Return `values`, which a CPU computes apart from the kernels that read them.

    Other platforms get no barrier, because it would add kernel launches.
    """
    return jax.lax.platform_dependent(
        values, cpu=jax.lax.optimization_barrier, default=lambda values: values
    )
