"""Solves a linear system by Jacobi iteration, and stops on `allclose`."""

import jax
import jax.numpy as jnp

import jaxops

type State = tuple[jax.Array, jax.Array, jax.Array]


@jax.jit
def solve(a: jax.Array, b: jax.Array, atol: float, most_steps: int) -> tuple[jax.Array, jax.Array]:
    """Returns the solution and the number of steps. `a` must be diagonally dominant."""

    def goes_on(state: State) -> jax.Array:
        _, residual, steps = state
        return ~jaxops.allclose(residual, 0.0, atol=atol) & (steps < most_steps)

    def improve(state: State) -> State:
        x, residual, steps = state
        x = x + residual / jnp.diag(a)
        return x, jaxops.gemv(a, x, b, alpha=-1.0), steps + 1

    x, _, steps = jax.lax.while_loop(goes_on, improve, (jnp.zeros_like(b), b, jnp.int32(0)))
    return x, steps


if __name__ == "__main__":
    a = jax.random.normal(jax.random.key(0), (1000, 1000)) + 100 * jnp.eye(1000)
    x, steps = solve(a, a.sum(1), atol=1e-3, most_steps=100)
    print(f"{steps} steps; the solution is all ones within {abs(x - 1).max():.1e}")
