"""The plan of the kernel that sums several products of one vector."""

import dataclasses
import itertools

from jaxops._core.chip import Chip
from jaxops._core.mosaic.plans import LaunchConfig, require
from jaxops._core.mosaic.rows.grid import RowGrid
from jaxops._core.mosaic.rows.tile import RowTile
from jaxops._core.mosaic.rows.tile_plan import ONE_ARRAY, plan_tile
from jaxops._ops.gemv.pallas import plan as single
from jaxops._ops.gemv.pallas.fma import FmaMainloop
from jaxops._ops.gemv.pallas.mma import MmaMainloop
from jaxops._ops.gemv.pallas.plan import GemvPlan
from jaxops._ops.gemv.pallas.problem import Problem
from jaxops._ops.gemv.pallas.wgmma import WgmmaMainloop

# A cluster has buffers for this many reductions.
_MOST_PRODUCTS_IN_CLUSTER = 2
# XLA adds up the splits, in any order. With more of them that could break gemv's error bound.
_MOST_SPLITS = 8


@dataclasses.dataclass(frozen=True)
class FusedProblem:
    products: tuple[Problem, ...]
    bundles: tuple[tuple[int, ...], ...]
    """Each gets blocks of its own. A block sums its tile of the bundle's products in turn."""


@dataclasses.dataclass(frozen=True)
class FusedPlan:
    problem: FusedProblem
    chip: Chip
    products: tuple[GemvPlan, ...]
    norm_tile: RowTile | None
    """With resident vectors, the rows that a block normalises at once."""

    def __post_init__(self) -> None:
        reason = obstacle(self.problem, self.products)
        require(reason is None, f"it has no obstacle, and {reason}")
        if self.norm_tile:
            norm_grid(self.problem).check(self.norm_tile, self.chip)
            require(self.norm_tile.blocks_per_row == 1, "a block normalises whole vectors")
        self.launch.check(self.chip)

    @property
    def splits(self) -> int:
        return self.products[0].split_k.splits

    @property
    def first_tiles(self) -> list[int]:
        """Where each bundle starts in the grid, and where the last one ends."""
        counts = (self.products[first].tiles.count for first, *_ in self.problem.bundles)
        return list(itertools.accumulate(counts, initial=0))

    @property
    def launch(self) -> LaunchConfig:
        largest = max((each.launch for each in self.products), key=lambda own: own.scratch_bytes)
        return dataclasses.replace(largest, grid=(self.splits, self.first_tiles[-1]))


def plan(problem: FusedProblem, chip: Chip) -> FusedPlan:
    first, norm_tile = problem.products[0], None
    if first.has_resident_vectors:
        norm_tile = plan_tile(norm_grid(problem), first.x_dtype, ONE_ARRAY, chip)
    return FusedPlan(problem, chip, plan_products(problem, chip), norm_tile)


def norm_grid(problem: FusedProblem) -> RowGrid:
    return RowGrid.of((problem.products[0].vectors,), problem.products[0].terms, 1, [0])


def plan_products(problem: FusedProblem, chip: Chip) -> tuple[GemvPlan, ...]:
    """The bundles fill the chip together, so each is planned as a part of one tall matrix."""
    outputs = sum(problem.products[first].outputs for first, *_ in problem.bundles)

    def plan_one(own: Problem) -> GemvPlan:
        tall = single.plan(dataclasses.replace(own, outputs=outputs), chip)
        is_cut_evenly = own.outputs % tall.tile_outputs == 0 == outputs % tall.tile_outputs
        return dataclasses.replace(tall, problem=own) if is_cut_evenly else single.plan(own, chip)

    return tuple(map(plan_one, problem.products))


def obstacle(problem: FusedProblem, plans: tuple[GemvPlan, ...]) -> str | None:
    """Why products with these plans cannot share a kernel."""
    first, most_products = plans[0], max(map(len, problem.bundles))
    if len({(each.split_k.cluster_size, each.split_k.splits) for each in plans}) > 1:
        return "the products share their terms among different numbers of blocks"
    if first.split_k.splits > _MOST_SPLITS:
        return "the partial sums need a kernel of their own"
    # A cluster's buffers have one shape for all.
    for bundle in problem.bundles if first.split_k.cluster_size == 1 else [range(len(plans))]:
        if len({(plans[at].sums_shape, plans[at].mainloop.result_layout) for at in bundle}) > 1:
            return "the products need different tiles"
    if first.split_k.cluster_size > 1 and most_products > _MOST_PRODUCTS_IN_CLUSTER:
        return f"a cluster sums at most {_MOST_PRODUCTS_IN_CLUSTER} products"
    if most_products > 1 and any(isinstance(each.mainloop, WgmmaMainloop) for each in plans):
        return "a block runs the TMA pipeline only once"
    loads_vectors = all(isinstance(each.mainloop, FmaMainloop | MmaMainloop) for each in plans)
    if first.problem.has_resident_vectors and not loads_vectors:
        return "wgmma takes its vectors from global memory"
    return None
