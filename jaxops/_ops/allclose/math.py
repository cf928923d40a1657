"""The closeness test, for the reference and the Pallas kernels alike."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._ops.allclose.signature import DEFAULT_ATOL, DEFAULT_RTOL, Operands


def tolerances(operands: Operands) -> tuple[Any, Any]:
    return (
        DEFAULT_RTOL if operands.rtol is None else operands.rtol,
        DEFAULT_ATOL if operands.atol is None else operands.atol,
    )


def is_surely_close(operands: Operands) -> jax.Array:
    """A cheap test that never passes wrongly. Ties, overflow, infinities and NaN fail it."""
    a, b = operands.a, operands.b
    rtol, atol = tolerances(operands)
    distance = jnp.abs(a - b)
    return (distance < atol + rtol * jnp.abs(b)) | (distance == 0)


def is_close(operands: Operands, equal_nan: bool) -> jax.Array:
    """Float64's verdict on float32 operands, except very near the threshold."""
    a, b = operands.a, operands.b
    rtol, atol = tolerances(operands)
    if a.dtype == jnp.float32:
        # Scaled, the distance cannot overflow, and a threshold near it cannot be subnormal.
        scale = jnp.where((jnp.abs(a) > 1) | (jnp.abs(b) > 1), 0.25, 2.0**60).astype(a.dtype)
        distance = jnp.abs(a * scale - b * scale)
        # The threshold is widened past its rounding errors, so that an exact tie passes.
        threshold = (atol * scale + rtol * jnp.abs(b * scale)) * (1 + 2.0**-21)
        # One that merely overflowed must not admit an infinite distance.
        admits = (distance < jnp.inf) | (rtol == jnp.inf) | (atol == jnp.inf)
        within = (distance <= threshold) & admits
    else:
        within = jnp.abs(a - b) <= atol + rtol * jnp.abs(b)
    close = (within & (jnp.abs(b) < jnp.inf)) | (a == b)
    return close | ((a != a) & (b != b)) if equal_nan else close
