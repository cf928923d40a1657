"""Launches a kernel body over a grid of blocks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.chip import target_chip
from jaxops._core.mosaic.architecture import call_for_chip
from jaxops._core.mosaic.team import Team, team_resources
from jaxops._core.mosaic.tiling import INT32_LIMIT, Index, unravel
from jaxops._core.shapes import Shape


def launch(
    name: str,
    body: Callable[[list[Index], Team, Any, Any], None],
    inputs: Any,
    output_types: Any,
    *,
    grid: Sequence[int],
    team_size: int = 1,
    swapped_shape: Shape = (),
) -> Any:
    """Runs `body(coordinates, team, input refs, output refs)` at each point of the grid.

    Inputs and outputs are pytrees. A team swaps float32 arrays of up to `swapped_shape`.
    """
    arrays, input_tree = jax.tree.flatten(inputs)
    types, output_tree = jax.tree.flatten(output_types)
    # Mosaic checks no grid limits, and only the axis that it makes CUDA's x reaches 2^31.
    blocks = math.prod(grid)
    if blocks * team_size >= INT32_LIMIT:
        raise ValueError(f"{name} would need {blocks * team_size} blocks; split the batch.")
    interpreted = target_chip().interpreted
    settings: dict[str, Any] = {}
    hidden_types: list[Any] = []
    if team_size > 1:
        hidden_types, scratch = team_resources(team_size, blocks, swapped_shape)
        settings = {"cluster": (team_size,), "cluster_names": ("team",), "scratch_types": scratch}

    def flat_body(*refs: Any) -> None:
        input_refs, other_refs = refs[: len(arrays)], refs[len(arrays) :]
        output_refs, team_refs = other_refs[: len(types)], other_refs[len(types) :]
        team = Team.open(team_size, *team_refs) if team_size > 1 else Team()
        coordinates = unravel(lax.axis_index("block"), grid)
        body(
            coordinates, team, input_tree.unflatten(input_refs), output_tree.unflatten(output_refs)
        )

    kernel = plgpu.kernel(
        flat_body,
        out_type=[*types, *hidden_types],
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=f"jaxops_{name}",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            # No kernel reads what it wrote, except through `Team`, which has its own barriers.
            unsafe_no_auto_barriers=True,
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpreted else None,
        **settings,
    )
    results = (
        kernel(*arrays) if interpreted else call_for_chip(target_chip(), kernel, arrays, types)
    )
    return output_tree.unflatten(results[: len(types)])
