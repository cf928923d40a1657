"""Follows a plan with the kernels' own index arithmetic, on Python integers."""

import itertools
import math

from jaxops._core.mosaic.tiling import Window, pieces, repeats

# The tiles between these many at either end are all alike.
EDGE_TILES = 16


def counted(window, span, extent):
    """The ranges of an axis that a sum over a window counts. All that it loads is in bounds."""
    repeated, applies = repeats(window, span)
    position = 0
    for piece in pieces(window, span):
        loaded = range(piece.start, piece.start + piece.size)
        assert loaded.start >= 0, f"{loaded} starts before the axis"
        assert loaded.stop <= extent, f"{loaded} leaves an axis of {extent}"
        assert len(loaded) % span == 0
        first, last = (max(at - position, 0) for at in (repeated.start, repeated.stop))
        yield from (loaded[:first], loaded[last:]) if applies else [loaded]
        position += len(loaded)


def assert_counted_once(windows, span, extent, start=0, stop=None):
    ranges = [each for window in windows for each in counted(window, span, extent) if each]
    for each in sorted(ranges, key=lambda each: each.start):
        assert each.start >= start, f"element {each.start} is counted twice"
        assert each.start == start, f"element {start} is left out"
        start = each.stop
    assert start == (extent if stop is None else stop), f"element {start} is left out"


def assert_tiled(window_of, blocks, span, extent):
    """`window_of(block)` for all of the blocks covers the axis once."""
    if blocks <= 2 * EDGE_TILES:
        return assert_counted_once(map(window_of, range(blocks)), span, extent)
    size, last = window_of(0).size, range(blocks - EDGE_TILES, blocks)
    assert_counted_once(map(window_of, range(EDGE_TILES)), span, extent, stop=EDGE_TILES * size)
    assert_counted_once(map(window_of, last), span, extent, start=last.start * size)


def assert_rows_covered(grid, tile):
    spans, counts = tile.layout.spans, grid.tile_counts(tile)
    assert_tiled(tile.segments.__getitem__, tile.blocks_per_row, spans[1], tile.row_shape[0])
    if tile.group:
        assert_counted_once([Window(0, tile.group)], spans[2], tile.group)
    tiled_axes = {grid.axis: spans[0]} | ({len(counts) - 1: spans[2]} if tile.width else {})
    for axis, (count, extent) in enumerate(zip(counts, grid.extents, strict=True)):
        if axis not in tiled_axes:
            assert count == extent
            continue

        def window_of(block, axis=axis):
            return grid.rows(tile, [block * (at == axis) for at in range(len(counts))])[axis]

        assert_tiled(window_of, count, tiled_axes[axis], extent)
    # Offsets within a tile are 32-bit.
    assert (tile.height - 1) * math.prod(grid.extents[grid.axis + 1 :]) * grid.length < 2**31


def steps_of_each_block(split_k, terms):
    for split, rank in itertools.product(range(split_k.splits), range(split_k.cluster_size)):
        steps = split_k.steps(terms, split, rank)
        windows = [steps.whole(step) for step in range(steps.whole_count)]
        windows += [steps.short] if steps.short.size and steps.takes_short else []
        assert len(windows) == steps.total_count
        yield windows


def assert_launch_fits(plan):
    launch, chip = plan.launch, plan.chip
    assert 0 < math.prod(launch.grid) * launch.cluster_size < 2**31
    assert launch.cluster_size <= chip.largest_cluster
    assert launch.shared_memory_bytes <= chip.shared_memory_bytes
