"""Choose a matrix product's tiles from a closed menu, by a model of the cycles that each would take."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from encfuse.ops.driver import PANEL_COLUMNS, PANEL_ROW_BYTES, shared_bytes_per_block
from encfuse.ops.layout import ceil_div, round_up

MAX_SPLITS = 8
_MAX_STAGES = 16
_HANDOFF_BYTES = 16
_STAGING_BYTES_PER_WARPGROUP = 64 * PANEL_ROW_BYTES


@dataclass(frozen=True)
class Tiling:
    """The arguments of `Tiling` in csrc/linear.cuh."""

    rows: int
    columns: int
    team_warpgroups: int
    teams: int
    cluster_size: int
    blocks_per_sm: int


MANY_ROWS = (Tiling(128, 128, 1, 2, 2, 1), Tiling(128, 256, 2, 1, 2, 1))
# These take half a multiprocessor, so that the next kernel can load its weights in the other half.
FEW_ROWS = (
    Tiling(64, 32, 1, 1, 1, 2),
    Tiling(64, 48, 1, 1, 1, 2),
    Tiling(64, 64, 1, 1, 1, 2),
    Tiling(64, 128, 1, 1, 1, 2),
    Tiling(128, 96, 2, 1, 1, 2),
)


@dataclass(frozen=True)
class Shape:
    rows: int
    columns: int
    depth: int
    products: int = 1


@dataclass(frozen=True)
class Plan:
    tiling: Tiling
    tile_rows: int
    splits: int
    panels_per_split: int
    tiles: int
    blocks: int
    stages: int
    shared_bytes: int


def plan_with(tiling: Tiling, shape: Shape, splits: int, multiprocessors: int) -> Plan:
    row_tiles = round_up(ceil_div(shape.rows, tiling.rows), tiling.cluster_size)
    # Rows are spread evenly, since a block's time follows the bytes that it loads.
    tile_rows = max(round_up(ceil_div(shape.rows, row_tiles), 8), tiling.rows - 56)
    panels = ceil_div(shape.depth, PANEL_COLUMNS)
    panels_per_split = ceil_div(panels, splits)
    splits = ceil_div(panels, panels_per_split)
    tiles = row_tiles * ceil_div(shape.columns, tiling.columns) * shape.products * splits
    blocks = min(tiles, multiprocessors * tiling.blocks_per_sm // tiling.cluster_size * tiling.cluster_size)

    staging_bytes = tiling.teams * tiling.team_warpgroups * _STAGING_BYTES_PER_WARPGROUP
    stage_bytes = (tile_rows + tiling.columns) * PANEL_ROW_BYTES + _HANDOFF_BYTES
    room = (shared_bytes_per_block(tiling.blocks_per_sm) - staging_bytes) // stage_bytes
    stages = min(room, panels_per_split * ceil_div(tiles, blocks), _MAX_STAGES)
    stages = max(stages, 2)  # a stage is released only once the next has been started
    shared_bytes = stages * stage_bytes + staging_bytes
    return Plan(tiling, tile_rows, splits, panels_per_split, tiles, blocks, stages, shared_bytes)


def cycles(plan: Plan, shape: Shape, multiprocessors: int) -> float:
    tiling = plan.tiling
    products = tiling.rows // 64 * max(2 * tiling.columns, 64 + tiling.columns)
    loads = (plan.tile_rows + tiling.columns / tiling.cluster_size) * PANEL_ROW_BYTES / 48
    epilogue = plan.tile_rows * tiling.columns / 16
    waves = ceil_div(plan.tiles, multiprocessors)
    exposed_epilogues = 1 if tiling.teams == 2 else waves
    total = waves * plan.panels_per_split * max(products * 1.0, loads) + exposed_epilogues * epilogue
    if tiling.blocks_per_sm == 1:
        total += 2000
    if plan.splits > 1:
        total += plan.splits * shape.rows * shape.columns * 8 / (multiprocessors * 32)
    return total


def candidates(shape: Shape, multiprocessors: int, may_split: bool) -> Iterator[Plan]:
    for tiling in MANY_ROWS:
        yield plan_with(tiling, shape, 1, multiprocessors)
    for tiling in FEW_ROWS:
        for splits in range(1, MAX_SPLITS + 1 if may_split else 2):
            yield plan_with(tiling, shape, splits, multiprocessors)


@functools.lru_cache(maxsize=1024)
def choose(shape: Shape, multiprocessors: int, split_cycles: float | None) -> Plan:
    """`split_cycles` is the fixed price of splitting the depth, or None where that is not possible."""

    def cost(plan: Plan) -> float:
        return cycles(plan, shape, multiprocessors) + ((split_cycles or 0) if plan.splits > 1 else 0)

    return min(candidates(shape, multiprocessors, split_cycles is not None), key=cost)
