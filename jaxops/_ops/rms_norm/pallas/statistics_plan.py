"""The launches that reduce rows in chunks to one set of statistics each."""

from collections.abc import Sequence

from jaxops._core.chip import Chip
from jaxops._core.mosaic.plans import require
from jaxops._core.mosaic.rows.grid import RowGrid
from jaxops._core.mosaic.rows.tile import RowTile
from jaxops._core.mosaic.rows.tile_plan import in_chunks
from jaxops._core.shapes import floor_power_of_two

# A block that reads one array takes this many elements, and half as many of several arrays.
_CHUNK_ELEMENTS = 8192


def plan_passes(tile: RowTile, *, with_products: bool) -> tuple[RowTile, ...]:
    """A tile for each launch. The first reads the rows, and the others the statistics so far."""
    # Strided rows keep long chunks even so, as each of a tile's many rows writes statistics.
    is_halved = with_products and not tile.width
    passes = [in_chunks(tile, _CHUNK_ELEMENTS // 2 if is_halved else _CHUNK_ELEMENTS)]
    while (count := passes[-1].chunks) > 1:
        whole = statistics_tile(tile, count, tile.threads_per_row)
        passes.append(in_chunks(whole, _CHUNK_ELEMENTS // 2))
    return tuple(passes)


def statistics_tile(tile: RowTile, count: int, threads: int) -> RowTile:
    """For the statistics of `count` chunks of each of the rows of `tile`."""
    vector_width = tile.vector_width if tile.width else 1
    threads = min(threads, floor_power_of_two(count))
    return RowTile(count, vector_width, threads, tile.height, tile.width, tile.threads_across)


def check_passes(passes: Sequence[RowTile], grid: RowGrid, chip: Chip) -> None:
    length = grid.length
    for tile in passes:
        require(tile.length == length, "each pass reads what the one before it wrote")
        grid._replace(length=length).check(tile, chip)
        length = tile.chunks
    require(not passes or length == 1, "the last pass leaves one set of statistics a row")
