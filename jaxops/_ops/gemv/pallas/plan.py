"""The plan of the gemv kernel: a mainloop, a tile of outputs, and how blocks share its terms."""

import dataclasses

from jaxops._core.chip import Chip
from jaxops._core.mosaic.plans import LaunchConfig, require
from jaxops._core.mosaic.split_k import SplitK
from jaxops._core.mosaic.tiling import Tiles
from jaxops._core.shapes import Shape
from jaxops._ops.gemv.pallas.decoding_wgmma_plan import plan_decoding_wgmma
from jaxops._ops.gemv.pallas.fma_plan import plan_fma
from jaxops._ops.gemv.pallas.mainloop import Mainloop, Scaling
from jaxops._ops.gemv.pallas.mma_plan import plan_mma
from jaxops._ops.gemv.pallas.problem import Problem
from jaxops._ops.gemv.pallas.wgmma_plan import plan_wgmma


@dataclasses.dataclass(frozen=True)
class GemvPlan:
    problem: Problem
    chip: Chip
    mainloop: Mainloop
    tile_outputs: int
    split_k: SplitK

    def __post_init__(self) -> None:
        require(self.tile_outputs <= self.problem.outputs, "a tile has no more outputs than exist")
        require(self.sums_shape[1] == self.tile_outputs, "a tile's outputs are whole spans")
        self.mainloop.check(self.problem, self.chip, self.tile_outputs, self.split_k.step_terms)
        self.split_k.check(self.problem.terms, self.mainloop.term_span)
        self.launch.check(self.chip)

    @property
    def tiles(self) -> Tiles:
        return Tiles(self.problem.outputs, self.tile_outputs)

    @property
    def sums_shape(self) -> Shape:
        return self.mainloop.result_layout.padded_shape([self.problem.vectors, self.tile_outputs])

    @property
    def launch(self) -> LaunchConfig:
        own = self.mainloop.scratch_bytes(self.problem, self.tile_outputs, self.split_k.step_terms)
        return LaunchConfig(
            (self.problem.matrices, self.split_k.splits, self.tiles.count),
            self.split_k.cluster_size,
            self.sums_shape,
            own + self.problem.resident_bytes,
        )

    @property
    def checks_for_overflow(self) -> bool:
        problem, scaling = self.problem, self.mainloop.scaling
        if scaling is Scaling.VECTORS:
            return True
        scales_sums = scaling is Scaling.SUMS or not problem.scales_vary_with_terms
        return (scales_sums or problem.has_tensor_scale) and problem.unscaled_sums_can_overflow


def plan(problem: Problem, chip: Chip) -> GemvPlan:
    schedule = (
        plan_decoding_wgmma(problem, chip)
        or plan_wgmma(problem, chip)
        or plan_mma(problem, chip)
        or plan_fma(problem, chip)
    )
    return GemvPlan(problem, chip, *schedule)
