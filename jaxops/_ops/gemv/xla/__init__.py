"""Spells `op(a) @ x` so that XLA is fast, keeps the error bound, and needs little memory."""
