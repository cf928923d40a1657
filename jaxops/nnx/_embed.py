"""Flax's embedding, for a table that may be quantised."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jaxops
from jaxops.nnx._kernel import resharded, rounded


class Embed(nnx.Embed):
    """The table already has a row for each output of `attend`, so it stays as it is."""

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        table = self.embedding.get_value()
        if not isinstance(table, jaxops.Quantized):
            return super().__call__(inputs, out_sharding)
        if not jnp.issubdtype(inputs.dtype, jnp.integer):
            raise ValueError(f"The tokens are {inputs.dtype}; pass integers.")
        rows = table.at[inputs].get(out_sharding=out_sharding).dequantize(self.dtype)
        # As in Flax, a token that is out of range gives NaN.
        wide = inputs.astype(jnp.int32) if inputs.dtype.itemsize < 4 else inputs
        exists = (wide < len(table)) & ((wide >= 0) | (wide + len(table) >= 0))
        return jnp.where(exists[..., None], rows, jnp.nan)

    def attend(self, query: jax.Array, out_sharding: Any = None) -> jax.Array:
        table = rounded(self.embedding.get_value(), self.dtype)
        return resharded(jaxops.gemv(table, jnp.asarray(query, self.dtype)), out_sharding)
