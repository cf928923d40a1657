"""allclose through its CPU handler."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.ffi_kernel import ffi_kernel
from jaxops._core.ffi_library import call_handler
from jaxops._core.shapes import full_shape
from jaxops._ops.allclose import batches, math
from jaxops._ops.allclose.signature import Operands, Options


def _run(operands: Operands, options: Options, platform: str) -> list[jax.Array]:
    flat = batches.flatten(operands, options)
    batch = full_shape(flat)[:-1]
    tolerances = [
        np.full((1,) * flat.a.ndim, each, np.float32) if isinstance(each, float) else each
        for each in math.tolerances(flat)
    ]
    (verdicts,) = call_handler(
        "allclose",
        [flat.a, flat.b, *tolerances],
        [((*batch, 1), jnp.bool)],
        equal_nan=options.equal_nan,
    )
    return [verdicts.reshape(batches.verdict_shape(operands, options))]


kernel = ffi_kernel(_run, lambda operands, options, _: batches.refusal(operands, options))
