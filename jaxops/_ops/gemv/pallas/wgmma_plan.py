"""When to use the `wgmma` mainloop, and its pipeline."""

from jaxops._core.chip import Chip
from jaxops._core.mosaic.occupancy import resident_clusters
from jaxops._core.mosaic.plans import LaunchConfig
from jaxops._core.mosaic.split_k import MOST_STEPS, SplitK
from jaxops._core.shapes import ceil_div
from jaxops._ops.gemv.pallas import wgmma
from jaxops._ops.gemv.pallas.mainloop import Schedule
from jaxops._ops.gemv.pallas.problem import Problem
from jaxops._ops.gemv.pallas.wgmma import CHAIN_TERMS, TILE_OUTPUTS, WgmmaMainloop

# The terms from which a pipeline makes up for its start. Along rows, the `mma.sync` mainloop takes
# up to 4,096 in a single step.
_FEWEST_DOWN_COLUMNS = 256
_FEWEST_DOWN_COLUMNS_FOR_ONE_VECTOR = 1024
_MOST_ALONG_ROWS_IN_REGISTERS = 4096
# A block that has its multiprocessor to itself needs the deep pipeline to keep the memory busy.
_DEEP_STAGES = 4
_SHALLOW_STAGES = 2


def plan_wgmma(problem: Problem, chip: Chip) -> Schedule | None:
    is_large = problem.is_large(chip)
    if not (wgmma.can_serve(problem, chip) and _walks_far(problem, is_large)):
        return None
    step_terms = 2 * CHAIN_TERMS if is_large else CHAIN_TERMS
    tiles = problem.matrices * ceil_div(problem.outputs, TILE_OUTPUTS)
    steps = ceil_div(problem.terms, step_terms)

    def is_one_wave(cluster_size: int) -> bool:
        return tiles <= resident_clusters(chip, cluster_size)

    sizes = range(1, min(chip.largest_cluster, steps) + 1)
    cluster_size = max([ceil_div(steps, MOST_STEPS), *filter(is_one_wave, sizes)])
    leaves_half_idle = is_large and 2 * tiles * cluster_size < chip.multiprocessors
    if cluster_size > chip.largest_cluster or leaves_half_idle:
        return None

    def fits(stages: int) -> bool:
        scratch = WgmmaMainloop(problem.transposed, stages).scratch_bytes(
            problem, TILE_OUTPUTS, step_terms
        )
        sums = (wgmma.padded_vectors(problem.vectors), TILE_OUTPUTS)
        launch = LaunchConfig((tiles,), cluster_size, sums, scratch)
        return launch.shared_memory_bytes <= chip.shared_memory_bytes

    stages = _DEEP_STAGES if is_one_wave(cluster_size) and fits(_DEEP_STAGES) else _SHALLOW_STAGES
    mainloop = WgmmaMainloop(problem.transposed, min(stages, ceil_div(steps, cluster_size)))
    return Schedule(mainloop, TILE_OUTPUTS, SplitK(step_terms, cluster_size))


def _walks_far(problem: Problem, is_large: bool) -> bool:
    if not problem.transposed:
        return is_large and problem.vectors > 1 and problem.terms > _MOST_ALONG_ROWS_IN_REGISTERS
    if problem.vectors == 1:
        return is_large and problem.terms >= _FEWEST_DOWN_COLUMNS_FOR_ONE_VECTOR
    return problem.terms >= _FEWEST_DOWN_COLUMNS
