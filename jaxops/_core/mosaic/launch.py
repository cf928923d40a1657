"""Launches a kernel body over a grid of blocks."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.chip import target_chip
from jaxops._core.mosaic.architecture import call_for_chip
from jaxops._core.mosaic.cluster import GRID_AXIS, Cluster, cluster_settings
from jaxops._core.mosaic.plans import LaunchConfig
from jaxops._core.mosaic.tiling import Index, unravel


def launch(
    name: str,
    body: Callable[[list[Index], Cluster, Any, Any], None],
    inputs: object,
    output_types: object,
    config: LaunchConfig,
) -> Any:
    """Runs `body(coordinates, cluster, input refs, output refs)` in every block.

    Inputs and outputs are pytrees, and the refs come in the same trees.
    """
    chip = target_chip()
    arrays, input_tree = jax.tree.flatten(inputs)
    types, output_tree = jax.tree.flatten(output_types)
    hidden_types, settings = cluster_settings(config)

    def flat_body(*refs: jax.Ref) -> None:
        input_refs, other_refs = refs[: len(arrays)], refs[len(arrays) :]
        output_refs, cluster_refs = other_refs[: len(types)], other_refs[len(types) :]
        cluster = Cluster.open(config.cluster_size, *cluster_refs) if cluster_refs else Cluster()
        at = unravel(lax.axis_index(GRID_AXIS), config.grid)
        body(at, cluster, input_tree.unflatten(input_refs), output_tree.unflatten(output_refs))

    kernel = plgpu.kernel(
        flat_body,
        out_type=[*types, *hidden_types],
        # Of CUDA's three axes, only x reaches 2^31.
        grid=(math.prod(config.grid),),
        grid_names=(GRID_AXIS,),
        kernel_name=f"jaxops_{name}",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            # The few places where a kernel reads what it wrote have barriers of their own.
            unsafe_no_auto_barriers=True,
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if chip.interpreted else None,
        **settings,
    )
    results = kernel(*arrays) if chip.interpreted else call_for_chip(chip, kernel, arrays, types)
    return output_tree.unflatten(results[: len(types)])
