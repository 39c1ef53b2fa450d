"""Choose attention's key blocks and its division of work, from a closed menu."""

import functools
from dataclasses import dataclass

from encfuse.ops.driver import PANEL_COLUMNS, PANEL_ROW_BYTES, shared_bytes_per_block
from encfuse.ops.layout import ceil_div

QUERY_ROWS = 64
_QUERY_SLOTS = 2
_CONTROL_BYTES = 1024
_MAX_STAGES = 16
_BLOCK_OVERHEAD_KEYS = 24  # what one more pass of the online softmax costs


@dataclass(frozen=True)
class Tiling:
    keys: int
    warpgroups: int
    blocks_per_sm: int


@dataclass(frozen=True)
class Plan:
    tiling: Tiling
    group_tiles: int
    items: int
    blocks: int
    stages: int
    shared_bytes: int


def _key_blocks(head_size: int) -> tuple[int, ...]:
    """Scores and output share the registers, so a wider head leaves room for fewer keys."""
    return (64, 80, 112, 128, 144) if head_size <= 64 else (64, 80, 112) if head_size <= 96 else (64, 80)


def _tiling(keys: int, few_tiles: bool) -> Tiling:
    return Tiling(keys, 1, 2) if few_tiles else Tiling(keys, 3, 1)


def menu(head_size: int) -> list[Tiling]:
    return [_tiling(keys, few_tiles) for keys in _key_blocks(head_size) for few_tiles in (True, False)]


def plan_with(
    tiling: Tiling, heads: int, queries: int, keys: int, head_size: int, multiprocessors: int
) -> Plan:
    row_bytes = ceil_div(head_size, PANEL_COLUMNS) * PANEL_ROW_BYTES
    fixed_bytes = tiling.warpgroups * _QUERY_SLOTS * QUERY_ROWS * row_bytes + _CONTROL_BYTES
    stage_bytes = 2 * tiling.keys * row_bytes
    room = min((shared_bytes_per_block(tiling.blocks_per_sm) - fixed_bytes) // stage_bytes, _MAX_STAGES)
    key_blocks, query_tiles = ceil_div(keys, tiling.keys), ceil_div(queries, QUERY_ROWS)
    slots = multiprocessors * tiling.blocks_per_sm

    # A whole head reads its keys once, if they fit twice over and there are heads enough to go round.
    whole_heads = 2 * key_blocks <= room and heads >= 2 * slots
    group_tiles = query_tiles if whole_heads else min(query_tiles, tiling.warpgroups)
    items = heads * ceil_div(query_tiles, group_tiles)
    blocks = min(items, slots)
    stages = min(room, key_blocks * ceil_div(items, blocks))
    return Plan(tiling, group_tiles, items, blocks, stages, fixed_bytes + stages * stage_bytes)


@functools.lru_cache(maxsize=1024)
def choose(heads: int, queries: int, keys: int, head_size: int, multiprocessors: int) -> Plan:
    """`heads` counts those of the whole batch."""
    block = min(_key_blocks(head_size), key=lambda size: ceil_div(keys, size) * (size + _BLOCK_OVERHEAD_KEYS))
    few_tiles = heads * ceil_div(queries, QUERY_ROWS) <= 2 * multiprocessors
    return plan_with(_tiling(block, few_tiles), heads, queries, keys, head_size, multiprocessors)
