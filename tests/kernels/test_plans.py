"""Properties of the plans that real chips get, for seeded random problems of every size."""

import dataclasses
import itertools
import math
import random

import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._core.blocks import block_sizes
from jaxops._core.chip import Instructions, describe
from jaxops._core.formats import FORMATS
from jaxops._core.mosaic import column_sum
from jaxops._core.mosaic.plans import InvalidPlan
from jaxops._core.mosaic.rows import grid as row_grid
from jaxops._core.mosaic.rows import tile_plan
from jaxops._core.mosaic.rows.grid import RowGrid
from jaxops._core.mosaic.split_k import Reduction, SplitK
from jaxops._core.mosaic.tiling import strided_count
from jaxops._ops.allclose.pallas import plan as allclose_plan
from jaxops._ops.gemv.pallas import fused_plan
from jaxops._ops.gemv.pallas import plan as gemv_plan
from jaxops._ops.gemv.pallas.decoding_wgmma_plan import plan_decoding_wgmma
from jaxops._ops.gemv.pallas.problem import Problem as GemvProblem
from jaxops._ops.gemv.pallas.wgmma import WgmmaMainloop
from jaxops._ops.quantize.pallas import by_rows
from jaxops._ops.quantize.pallas import encode as encode_kernel
from jaxops._ops.rms_norm.pallas import backward_plan, forward_plan
from tests.kernels import coverage
from tests.kernels.calls import BLOCKS, sizes
from tests.support import DTYPES

PROBLEMS = 250
H100 = describe((9, 0))
CHIPS = {
    "A100": describe((8, 0)),
    "RTX 3090": describe((8, 6)),
    "L4": describe((8, 9), 58),
    "H100": H100,
    "a seventh of an H100": describe((9, 0), 16),
    "two sevenths of an H100": describe((9, 0), 32),
    "B200": describe((10, 0)),
    "RTX 5090": describe((12, 0)),
}
FLOATS = list(map(jnp.dtype, DTYPES))
BFLOAT16, E4M3 = jnp.dtype("bfloat16"), jnp.dtype("float8_e4m3fn")


@pytest.fixture(params=CHIPS)
def chip(request):
    return CHIPS[request.param]


@pytest.fixture
def rng(request):
    return random.Random(request.node.name)


def random_grid(rng):
    """A third of the grids have strided rows, and some have two axes that count rows."""
    rows, length, *stride = sizes(rng, rng.choice([2, 2, 3]), 9)
    extents = rng.choice([(rows,), (rows,), (3, rows)])
    return RowGrid.of(extents, length, math.prod(stride), range(len(extents)))


def check_passes(grid, passes):
    for tile in passes:
        coverage.assert_rows_covered(grid, tile)
        grid = grid._replace(length=tile.chunks)
    assert not passes or grid.length == 1


def check_forward(plan):
    grid, tile = plan.problem.grid, plan.tile
    coverage.assert_rows_covered(grid, tile)
    coverage.assert_launch_fits(plan)
    check_passes(grid, plan.passes)
    if plan.look_back:
        # The first ticket that normalises waits for the last chunk of the first row.
        assert tile.chunks - 1 <= plan.look_back
        assert plan.launch.grid == (grid.row_count * tile.chunks + plan.look_back,)


def check_split_k(plan, span):
    steps = list(coverage.steps_of_each_block(plan.split_k, plan.problem.terms))
    coverage.assert_counted_once(itertools.chain(*steps), span, plan.problem.terms)
    # A thread's longest chain of additions: within a step, and then over the steps.
    assert plan.split_k.step_terms // span <= 32
    assert all(1 <= len(windows) <= 33 for windows in steps)
    coverage.assert_launch_fits(plan)


def test_norm_forward(chip, rng):
    for _ in range(PROBLEMS):
        grid, dtype = random_grid(rng), rng.choice([*FLOATS, E4M3])
        problem = forward_plan.Problem(grid, dtype, has_second_stream=rng.random() < 0.5)
        check_forward(forward_plan.plan(problem, chip))


def test_norm_forward_with_groups_of_scales(chip, rng):
    longest = tile_plan.longest_whole_row(tile_plan.ONE_ARRAY, chip)
    for _ in range(PROBLEMS):
        group = rng.choice([16, 32, 64, 128])
        groups = round(2 ** rng.uniform(1, math.log2(longest // group)))
        grid = RowGrid.of(sizes(rng, 1, 5), groups * group, 1, [0])
        plan = forward_plan.plan(forward_plan.Problem(grid, rng.choice(FLOATS), group), chip)
        check_forward(plan)
        assert plan.tile.chunks == 1


def test_the_batch_changes_no_order_of_a_sum(chip, rng):
    for _ in range(PROBLEMS):
        (length,), dtype = sizes(rng, 1, rng.choice([3, 6])), rng.choice(FLOATS)
        grids = (RowGrid.of((rows,), length, 1, [0]) for rows in (1, 7, 50000))
        tiles = (forward_plan.plan(forward_plan.Problem(each, dtype), chip).tile for each in grids)
        assert len({dataclasses.replace(tile, height=1) for tile in tiles}) == 1


def test_norm_backward(chip, rng):
    for _ in range(PROBLEMS):
        grid = random_grid(rng)
        kept = [1] * len(grid.extents)
        if grid.axis == 1 and rng.random() < 0.5:
            kept[0] = grid.extents[0]
        dtypes = tuple(rng.choices(FLOATS, k=rng.choice([2, 3])))
        problem = backward_plan.Problem(grid, tuple(kept), dtypes, rng.choice([0, 1, 2]))
        plan = backward_plan.plan(problem, chip)
        coverage.assert_rows_covered(grid, plan.tile)
        coverage.assert_launch_fits(plan)
        check_passes(grid, plan.passes)
        assert strided_count(plan.steps, plan.workers - 1, plan.workers) >= 1
        assert strided_count(plan.steps, 0, plan.workers) <= 64

        gradients, workers, _ = plan.launch.grid
        if (tiles := math.prod(grid.tile_counts(plan.tile))) <= 200:
            walked = [
                tuple(plan.rows(gradient, worker, step))
                for gradient, worker in itertools.product(range(gradients), range(workers))
                for step in range(strided_count(plan.steps, worker, workers))
            ]
            assert len(walked) == len(set(walked)) == tiles


def random_gemv_problem(rng):
    *batch, rows, columns = sizes(rng, rng.choice([2, 2, 2, 3]), 8.5)
    transposed, x_dtype = rng.random() < 0.5, rng.choice(FLOATS)
    a_dtype = rng.choice([x_dtype, x_dtype, E4M3, rng.choice(FLOATS), rng.choice(list(FORMATS))])
    scale_dtype, block = None, "tensor"
    if a_dtype in FORMATS:
        scale_dtype, block = rng.choice(FORMATS[a_dtype].scale_dtypes), rng.choice(BLOCKS)
        columns += -columns % FORMATS[a_dtype].per_word
    outputs, terms = (columns, rows) if transposed else (rows, columns)
    vectors, terms = (
        rng.choice([1, 8, 16, rng.randint(2, 15), rng.randint(17, 128)]),
        min(terms, 2**21),
    )
    shape = (terms, outputs) if transposed else (outputs, terms)
    sums = (math.prod(batch), vectors, outputs, terms, transposed, a_dtype)
    problem = GemvProblem(*sums, x_dtype, scale_dtype, block_sizes(block, shape))
    if a_dtype in FORMATS and rng.random() < 0.5:
        zero_point_dtype = FORMATS[a_dtype].zero_point_dtype
        problem = dataclasses.replace(problem, zero_point_dtype=zero_point_dtype)
    return problem


def test_gemv(chip, rng):
    for _ in range(4 * PROBLEMS):
        problem = random_gemv_problem(rng)
        vectors, outputs = problem.vectors, problem.outputs
        if vectors > 16 and not plan_decoding_wgmma(problem, chip):
            continue
        plan = gemv_plan.plan(problem, chip)
        vector_span, output_span = plan.mainloop.result_layout.spans
        assert vector_span <= vectors
        coverage.assert_tiled(plan.tiles.__getitem__, plan.launch.grid[-1], output_span, outputs)
        if isinstance(plan.mainloop, WgmmaMainloop):
            assert Instructions.WGMMA in chip.instructions
            # TMA fills a short step with zeros, so nothing steps back.
            check_split_k(plan, span=64)
        else:
            check_split_k(plan, plan.mainloop.term_span)


def test_fused_gemv(chip, rng):
    for _ in range(PROBLEMS):
        first = dataclasses.replace(random_gemv_problem(rng), matrices=1)
        if first.vectors > 16 and not plan_decoding_wgmma(first, chip):
            continue
        is_small = first.vectors <= 4 and first.vectors * first.terms <= 8192
        first = dataclasses.replace(first, has_resident_vectors=is_small)
        taller = dataclasses.replace(first, outputs=first.outputs * rng.choice([1, 3, 4]))
        problem = fused_plan.FusedProblem((taller, first, first), ((0,), (1, 2)))
        if fused_plan.obstacle(problem, fused_plan.plan_products(problem, chip)):
            continue
        plan = fused_plan.plan(problem, chip)
        coverage.assert_launch_fits(plan)
        for own, blocks in zip(plan.products, np.diff(plan.first_tiles), strict=False):
            span = own.mainloop.result_layout.spans[1]
            coverage.assert_tiled(own.tiles.__getitem__, int(blocks), span, own.problem.outputs)
        if is_small:
            coverage.assert_rows_covered(fused_plan.norm_grid(problem), plan.norm_tile)


def test_column_sum(chip, rng):
    for _ in range(PROBLEMS):
        matrices, terms, outputs = sizes(rng, 3, 8)
        problem = Reduction(matrices, 1, outputs, min(terms, 2**18), True, jnp.dtype("float32"))
        plan = column_sum.plan(problem, chip)
        tiles = plan.launch.grid[-1]
        coverage.assert_tiled(plan.tiles.__getitem__, tiles, plan.columns.span, outputs)
        check_split_k(plan, plan.rows.span)


def test_allclose(chip, rng):
    for _ in range(PROBLEMS):
        verdicts, length = rng.choice(
            [sizes(rng, 2, 9), (1, *sizes(rng, 1, rng.choice([3, 6, 10])))]
        )
        dtypes = tuple(rng.choices([*FLOATS, E4M3], k=rng.randint(1, 4)))
        plan = allclose_plan.plan(allclose_plan.Problem(verdicts, length, dtypes), chip)
        tiles = plan.tiles
        coverage.assert_tiled(tiles.__getitem__, tiles.count, plan.threads.span, tiles.extent)
        assert length - tiles.extent < plan.threads.vector_width
        assert strided_count(tiles.count, plan.workers - 1, plan.workers) >= 1
        coverage.assert_launch_fits(plan)


def test_quantize(chip, rng):
    longest = tile_plan.longest_whole_row(tile_plan.ONE_ARRAY, chip)
    for _ in range(PROBLEMS):
        (rows, columns), dtype = sizes(rng, 2, 9), rng.choice([*FLOATS, E4M3])
        plan = encode_kernel.plan(encode_kernel.Problem(1, rows, columns, dtype), chip)
        axes = zip(plan.tiles, plan.launch.grid[1:], plan.threads, (rows, columns), strict=True)
        for tiles, blocks, threads, extent in axes:
            coverage.assert_tiled(tiles.__getitem__, blocks, threads.span, extent)
        coverage.assert_launch_fits(plan)

        grid = RowGrid.of((rows,), min(columns, longest), 1, [0])
        plan = by_rows.plan(by_rows.Problem(grid, dtype), chip)
        coverage.assert_rows_covered(grid, plan.tile)
        coverage.assert_launch_fits(plan)


class TestABlockTooManyForARow:
    """Eight blocks round their parts of 33,000 up to 5,120 elements, and seven then cover it."""

    PROBLEM = forward_plan.Problem(RowGrid.of((77,), 33000, 1, [0]), BFLOAT16)

    @pytest.fixture
    def _fault(self, monkeypatch):
        monkeypatch.setattr(tile_plan, "_segment_count", lambda _, wanted: math.ceil(wanted))

    def test_is_not_planned(self):
        plan = forward_plan.plan(self.PROBLEM, H100)
        check_forward(plan)
        assert plan.tile.cluster_size == 7

    @pytest.mark.usefixtures("_fault")
    def test_is_refused_by_the_plan(self):
        with pytest.raises(InvalidPlan, match="each of the 8 blocks of a row has a segment"):
            forward_plan.plan(self.PROBLEM, H100)

    @pytest.mark.usefixtures("_fault")
    def test_is_caught_by_the_random_problems_without_the_plans_own_checks(self, monkeypatch):
        monkeypatch.setattr(row_grid, "require", lambda *_: None)
        with pytest.raises(AssertionError, match="element 27880 is counted twice"):
            check_forward(forward_plan.plan(self.PROBLEM, H100))
        with pytest.raises(AssertionError, match="is counted twice"):
            test_norm_forward(H100, random.Random(0))


@pytest.mark.parametrize(
    ("change", "invariant"),
    [
        ({"chip": CHIPS["A100"]}, "wgmma serves the chip"),
        ({"split_k": SplitK(256, cluster_size=9)}, "have 1 to 8 blocks"),
        ({"split_k": SplitK(256)}, "more than 32 whole steps"),
        ({"split_k": SplitK(256, splits=65)}, "every block has a step"),
        ({"split_k": SplitK(200, splits=4)}, "whole spans"),
        ({"mainloop": WgmmaMainloop(True, stages=8)}, "shared memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_edited_plan_is_checked_again(change, invariant):
    problem = GemvProblem(1, 8, 4096, 16384, True, BFLOAT16, BFLOAT16, None, (16384, 4096))
    with pytest.raises(InvalidPlan, match=invariant):
        dataclasses.replace(gemv_plan.plan(problem, H100), **change)
