"""Choose attention's key blocks and its division of work, from a closed menu."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from encfuse.ops.driver import BARRIER_BYTES, EXCLUSIVE_SHARED_BYTES, MAX_SHARED_BYTES, MAX_STAGES
from encfuse.ops.layout import ceil_div, round_up
from encfuse.ops.operand import PANEL_ROW_BYTES

QUERY_ROWS = 64
_QUERY_SLOTS = 2
_KEY_SPLITS = 3


_BLOCK_OVERHEAD_KEYS = 24  # what one more pass of the online softmax costs


@dataclass(frozen=True)
class Head:
    size: int
    element_bytes: int
    is_packed: bool = False


@dataclass(frozen=True)
class Tiling:
    keys: int
    warpgroups: int
    splits_keys: bool


@dataclass(frozen=True)
class Plan:
    tiling: Tiling
    group_tiles: int
    items: int
    blocks: int
    stages: int
    shared_bytes: int


def _key_blocks(head: Head) -> tuple[int, ...]:
    """Scores and output share the registers, so a wider head leaves room for fewer keys."""
    if head.element_bytes == 4:
        return (16,)
    return (64, 80, 96) if head.size <= 64 else (64, 80)


def _tiling(block: int, head: Head, few_tiles: bool, one_block: bool) -> Tiling:
    if few_tiles:
        return Tiling(block, 1 if one_block else _KEY_SPLITS, splits_keys=True)
    if head.element_bytes == 4:  # as many as leave room for keys beside their queries
        return Tiling(block, 4 if head.size <= 64 else 3 if head.size <= 96 else 2, splits_keys=False)
    return Tiling(block, 4 if head.size <= 80 and not one_block else 3, splits_keys=False)


def menu(head: Head) -> list[Tiling]:
    forms = list(itertools.product((False,) if head.is_packed else (True, False), (True, False)))
    return list(dict.fromkeys(_tiling(block, head, *form) for block in _key_blocks(head) for form in forms))


def _plans(
    tiling: Tiling, heads: int, queries: int, keys: int, head: Head, multiprocessors: int
) -> Iterator[tuple[float, Plan]]:
    """For each size of a group, with the time of the busiest block, in tiles."""
    row_bytes = round_up(head.size * head.element_bytes, PANEL_ROW_BYTES)
    slot_bytes, stage_bytes = _QUERY_SLOTS * QUERY_ROWS * row_bytes, 2 * tiling.keys * row_bytes
    if tiling.splits_keys:
        partial_bytes = QUERY_ROWS * (round_up(head.size, 16) + 8) * 4
        fixed_bytes = BARRIER_BYTES + slot_bytes + (tiling.warpgroups - 1) * partial_bytes
    else:
        fixed_bytes = BARRIER_BYTES + tiling.warpgroups * slot_bytes
    room = min((MAX_SHARED_BYTES - fixed_bytes) // stage_bytes, MAX_STAGES)
    key_blocks, query_tiles = ceil_div(keys, tiling.keys), ceil_div(queries, QUERY_ROWS)

    sizes = list(range(min(query_tiles, 1 if tiling.splits_keys else tiling.warpgroups), 0, -1))
    # A whole head reads its keys once, if they fit beside the next head's.
    if not tiling.splits_keys and key_blocks * min(ceil_div(heads, multiprocessors), 2) <= room:
        sizes.insert(0, query_tiles)
    for group_tiles in sizes:
        groups = ceil_div(query_tiles, group_tiles)
        items, missing = heads * groups, groups * group_tiles - query_tiles
        blocks = items if tiling.splits_keys else min(items, multiprocessors)
        while missing and items > blocks and math.gcd(blocks, groups) > 1:  # so that all get short groups too
            blocks -= 1
        turns = ceil_div(items, blocks)
        tiles = turns * group_tiles - turns // groups * missing
        # A warpgroup alone takes twice as long over a tile. Keys that do not stay on chip cost more to load.
        time = max(tiles, 2 * ceil_div(tiles, tiling.warpgroups)) + turns * (0.4 if key_blocks <= room else 1)
        stages = min(room, key_blocks * turns)
        shared_bytes = max(fixed_bytes + stages * stage_bytes, EXCLUSIVE_SHARED_BYTES)
        yield time, Plan(tiling, group_tiles, items, blocks, stages, shared_bytes)


def plan_with(tiling: Tiling, heads: int, queries: int, keys: int, head: Head, multiprocessors: int) -> Plan:
    return min(_plans(tiling, heads, queries, keys, head, multiprocessors), key=lambda pair: pair[0])[1]


@functools.lru_cache(maxsize=1024)
def choose(heads: int, queries: int, keys: int, head: Head, multiprocessors: int) -> Plan:
    """`heads` counts those of the whole batch."""
    few_tiles = heads * ceil_div(queries, QUERY_ROWS) <= multiprocessors and not head.is_packed
    at_once = _KEY_SPLITS if few_tiles else 1

    def cost(block: int) -> int:
        merge = _BLOCK_OVERHEAD_KEYS * 2 if few_tiles and keys > block else 0
        return ceil_div(keys, at_once * block) * (block + _BLOCK_OVERHEAD_KEYS) + merge

    block = min(_key_blocks(head), key=cost)
    tiling = _tiling(block, head, few_tiles, one_block=keys <= block)
    return plan_with(tiling, heads, queries, keys, head, multiprocessors)
