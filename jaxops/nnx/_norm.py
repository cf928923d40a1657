"""A drop-in for Flax's RMSNorm."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxops


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm` on `jaxops.rms_norm`, with the same arguments, parameters and dtypes.

    Checkpoints load into either. Masks, `axis_name`, complex numbers and an empty `reduction_axes`
    take Flax's own path.

    Example:
      >>> from flax import nnx
      >>> from jaxops.nnx import RMSNorm
      >>> RMSNorm(4, rngs=nnx.Rngs(0))(jnp.full((2, 4), 3.0)).round(3)[0]
      Array([1., 1., 1., 1.], dtype=float32)
    """

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        scale = None if self.scale is None else self.scale[...]
        # Only a dtype that the module asks for may round. The kernel widens by itself.
        promoted_x, promoted_scale = self.promote_dtype((x, scale), dtype=self.dtype)
        is_complex = jnp.iscomplexobj(x) or jnp.iscomplexobj(promoted_x)
        if (
            mask is not None
            or self.axis_name is not None
            or is_complex
            or not np.size(self.reduction_axes)
        ):
            return super().__call__(x, mask)
        if self.dtype is not None:
            x, scale = promoted_x, promoted_scale
        axis = self.reduction_axes
        if scale is not None:
            features = np.atleast_1d(self.feature_axes) % x.ndim
            scale = scale.reshape([n if at in features else 1 for at, n in enumerate(x.shape)])
            if np.size(axis) == x.ndim:
                scale = jnp.broadcast_to(scale, x.shape)
        return jaxops.rms_norm(x, scale, axis=axis, eps=self.epsilon, out_dtype=promoted_x.dtype)
