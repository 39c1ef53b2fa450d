"""Choose a matrix product's tiles from a closed menu, by a model of the cycles that each would take."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from encfuse.ops import halve
from encfuse.ops.driver import BARRIER_BYTES, EXCLUSIVE_SHARED_BYTES, MAX_SHARED_BYTES, MAX_STAGES
from encfuse.ops.layout import ceil_div, round_up
from encfuse.ops.operand import PANEL_ROW_BYTES, Operand

_POWER_BOUND_FLOPS = 10e9
_WHOLE_MULTIPROCESSOR_CYCLES = 2750  # such a block cannot start until its predecessor's has gone
_CLUSTER_CYCLES = 2650
_FEW_WAVES = 2  # with more, the costs of a cluster's start and of a late residual do not show
_FEW_ROWS_SHARED_BYTES = 190 * 1024  # leaves room for the blocks of a row kernel

LAUNCH_CYCLES = 3000.0  # what one more dependent kernel costs
_HALVING_CYCLES = 0.005  # for each element of an fp32 operand
_CUTTING_CYCLES = 170  # for each panel of fp32 pieces, beyond its products
_RESCALING_FACTOR = 1.1  # for a warpgroup that rescales its own sums while it multiplies
_TURNAROUND_CYCLES = (1500, 4000)  # between two tiles of pieces, without a residual and with one


@dataclass(frozen=True)
class Tiling:
    """The arguments of `Tiling` in csrc/linear.cuh."""

    rows: int
    columns: int
    team_warpgroups: int
    teams: int
    cluster_size: int
    blocks_per_sm: int
    depth_teams: int = 1

    def has_spare_warps(self) -> bool:
        """As `Roles` in csrc/pipeline.cuh pads the loader to a warpgroup."""
        return self.blocks_per_sm == 1 and self.teams * self.team_warpgroups > 1


MANY_ROWS = (
    Tiling(128, 96, 1, 2, 1, 1),
    Tiling(128, 128, 1, 2, 2, 1),
    Tiling(128, 192, 1, 2, 2, 1),
    Tiling(128, 256, 2, 1, 2, 1),
)
# For a wave or two, in which a second team would have no epilogue to hide.
SOME_ROWS = (Tiling(128, 128, 2, 1, 1, 1), *(Tiling(192, columns, 3, 1, 1, 1) for columns in (96, 128)))
# These keep to half of the registers, so that their neighbours in the stream can overlap with them.
FEW_ROWS = (
    *(Tiling(64, columns, 1, 1, 1, 2) for columns in (32, 48, 64, 128)),
    *(Tiling(128, columns, 2, 1, 1, 2) for columns in (48, 64, 80, 96)),
)


# With many rows, fp32 operands are halved beforehand. With few, they are cut into pieces on chip.
HALVED = tuple(Tiling(128, columns, 2, 1, 2, 1) for columns in (64, 96, 128))
IN_PIECES = tuple(Tiling(rows, 64, 1, 1, 1, 2, depth_teams=2) for rows in (32, 40, 48))

# By the channels that share a scale. The widest tile is the cheapest to rescale, but only once a stage.
IN_FP8 = {0: MANY_ROWS[1:3], 128: MANY_ROWS[1:], 64: MANY_ROWS[1:2]}
# An FP8 result is as wide as a stage of the product that reads it. The second is for gate and up.
QUANTISING = (MANY_ROWS[1], Tiling(64, 256, 1, 2, 2, 1))

# A head's Q, K and V, by the rows of a sequence. Those that do not divide 128 waste less of a taller tile.
ATTENDED_HEAD_SIZE = 64
ATTENDED = {rows: Tiling(256, 192, 2, 1, 2, 1) if 128 % rows else MANY_ROWS[2] for rows in (16, 32, 64, 80)}


@dataclass(frozen=True)
class Shape:
    operand: Operand
    rows: int
    columns: int
    depth: int
    products: int = 1
    weights_in_tile: int = 1  # side by side, of `columns` rows each
    head_size: int = 0  # if not 0, the epilogue works on whole heads
    has_residual: bool = False
    scale_block: int = 0  # the channels of an FP8 input that share a scale; 0 for a whole row
    quantises: bool = False
    sequence_rows: int = 0  # if not 0, the epilogue attends within sequences that are padded to this

    @property
    def weight_rows(self) -> int:
        return self.columns * self.products * self.weights_in_tile


@dataclass(frozen=True)
class Plan:
    tiling: Tiling
    tile_rows: int
    column_tiles: int
    splits: int
    panels: int
    panels_per_split: int
    tiles: int
    blocks: int
    stages: int
    shared_bytes: int

    def prefetch_steps(self) -> int:
        """Cutting pieces leaves L2 time to spare, so each load that waits for a stage takes a step too."""
        has_time = self.tiling.depth_teams > 1 and self.tiles == self.blocks
        return 1 + has_time * max(self.panels_per_split - self.stages, 0)


def is_halved(tiling: Tiling, shape: Shape) -> bool:
    return shape.operand is Operand.F32 and tiling.depth_teams == 1


def _stages(tiling: Tiling, shape: Shape, tile_rows: int, panels_per_block: int) -> tuple[int, int]:
    """How many fit and are of use, and the shared memory that the block then needs."""
    head_bytes = shape.head_size * max(shape.operand.element_bytes, 2)
    staging_row_bytes = max(2 * (head_bytes | 16), PANEL_ROW_BYTES)
    fixed_bytes = (
        BARRIER_BYTES + tiling.teams * tiling.depth_teams * tiling.team_warpgroups * 64 * staging_row_bytes
    )
    if shape.sequence_rows:  # a tile's keys and values
        fixed_bytes = BARRIER_BYTES + tiling.teams * tiling.rows * 2 * PANEL_ROW_BYTES
    if tiling.depth_teams > 1:
        fixed_bytes += tiling.depth_teams * tiling.rows * (tiling.columns + 4) * 4  # the teams' sums
    input_panels, weight_panels = 1 + (shape.operand is Operand.F32), 1 + is_halved(tiling, shape)
    stage_bytes = (input_panels * tile_rows + weight_panels * tiling.columns) * PANEL_ROW_BYTES
    limit = MAX_SHARED_BYTES if tiling.blocks_per_sm == 1 else _FEW_ROWS_SHARED_BYTES
    room = min((limit - fixed_bytes) // stage_bytes, MAX_STAGES)
    each = min(room // tiling.depth_teams, ceil_div(panels_per_block, tiling.depth_teams))
    stages = max(each * tiling.depth_teams, 2)  # a stage is released only once the next has been started
    return stages, max(stages * stage_bytes + fixed_bytes, EXCLUSIVE_SHARED_BYTES)


def plan_with(tiling: Tiling, shape: Shape, splits: int, multiprocessors: int) -> Plan:
    most_rows = tiling.rows - tiling.rows % (shape.sequence_rows or 1)
    row_tiles = round_up(ceil_div(shape.rows, most_rows), tiling.cluster_size)
    column_tiles = ceil_div(shape.columns * shape.weights_in_tile, tiling.columns)
    # Rows are spread evenly, since a block's time follows the bytes that it loads. Pieces are cut in place.
    fewest_rows = most_rows if tiling.depth_teams > 1 or shape.sequence_rows else tiling.rows - 56
    tile_rows = max(round_up(ceil_div(shape.rows, row_tiles), 8), fewest_rows)
    stage_depth = halve.STAGE_DEPTH if is_halved(tiling, shape) else shape.operand.panel_columns
    panels = ceil_div(shape.depth, stage_depth)
    panels_per_split = ceil_div(panels, splits)
    splits = ceil_div(panels, panels_per_split)
    tiles = row_tiles * column_tiles * shape.products * splits
    blocks = min(tiles, multiprocessors // tiling.cluster_size * tiling.cluster_size)
    memory = _stages(tiling, shape, tile_rows, panels_per_split * ceil_div(tiles, blocks))
    return Plan(tiling, tile_rows, column_tiles, splits, panels, panels_per_split, tiles, blocks, *memory)


def cycles(plan: Plan, shape: Shape, multiprocessors: int) -> float:
    """The coefficients are fitted to sweeps of every tiling over encoder shapes on an H100."""
    tiling = plan.tiling
    waves = plan.tiles / plan.blocks
    # A 128-byte row costs a cycle on its way into the multiprocessor, and one on the path that all share.
    own_rows = plan.tile_rows + tiling.columns
    shared_rows = (plan.tile_rows + tiling.columns / tiling.cluster_size) * plan.blocks / multiprocessors
    panel = max(
        tiling.rows // 64 * max(2 * tiling.columns, 64 + tiling.columns), 1.19 * (own_rows + shared_rows)
    )
    preparation = 0.0
    if is_halved(tiling, shape):
        panel, shared_rows = 3 * panel, 2 * shared_rows
        elements = (shape.rows + shape.weight_rows) * shape.depth
        preparation = LAUNCH_CYCLES + _HALVING_CYCLES * elements
    elif tiling.depth_teams > 1:
        panel = _CUTTING_CYCLES + 8 * tiling.rows
        preparation = (math.ceil(waves) - 1) * _TURNAROUND_CYCLES[shape.has_residual]
    elif shape.scale_block and tiling.teams == 2:
        panel *= _RESCALING_FACTOR
    if 2 * shape.rows * shape.weight_rows * shape.depth > _POWER_BOUND_FLOPS:
        # Traffic then costs clock speed, and multiprocessors that idle in the last wave give some back.
        panel, waves = panel + 1.1 * shared_rows, 0.42 * waves + 0.58 * math.ceil(waves)
    else:
        waves = math.ceil(waves)
    # The widest sums leave no registers in which to load a residual ahead.
    is_short = waves <= _FEW_WAVES
    is_late = is_short and tiling.teams == 2 and tiling.columns > 128
    residual = (0.25 if is_late else 0.1) * (shape.has_residual and plan.splits == 1)
    epilogues = (1 if tiling.teams == 2 else waves) * (0.165 + residual) * plan.tile_rows * tiling.columns
    partial_sums = 0.47 * plan.splits * shape.rows * shape.columns / multiprocessors if plan.splits > 1 else 0
    start = _WHOLE_MULTIPROCESSOR_CYCLES * (tiling.blocks_per_sm == 1) + _CLUSTER_CYCLES * (
        is_short and tiling.cluster_size > 1
    )
    return preparation + start + waves * plan.panels_per_split * panel + epilogues + partial_sums


def menu(shape: Shape) -> tuple[Tiling, ...]:
    if shape.sequence_rows:
        return (ATTENDED[shape.sequence_rows],)
    if shape.head_size:
        if shape.operand is not Operand.F32:
            return (Tiling(128, 2 * shape.head_size, 1, 2, 2, 1),)
        warpgroups = 2 if shape.head_size <= 72 else 1  # as many as leave room for two stages
        return (Tiling(64 * warpgroups, 2 * shape.head_size, warpgroups, 1, 2, 1),)
    if shape.quantises:
        return (QUANTISING[shape.weights_in_tile - 1],)
    if shape.operand is Operand.E4M3:
        return IN_FP8[shape.scale_block]
    in_fp32 = IN_PIECES + (HALVED if shape.depth <= halve.MAX_DEPTH else ())
    tilings = in_fp32 if shape.operand is Operand.F32 else MANY_ROWS + SOME_ROWS + FEW_ROWS
    return tuple(tiling for tiling in tilings if tiling.columns % (16 * shape.weights_in_tile) == 0)


def can_split(tiling: Tiling) -> bool:
    return tiling.teams == tiling.cluster_size == 1


def most_splits(shape: Shape) -> int:
    """As many as `Splits` in csrc/layer_norm.cuh adds up."""
    return 6 if shape.operand is Operand.F32 else 4


def candidates(shape: Shape, multiprocessors: int, may_split: bool) -> Iterator[Plan]:
    for tiling in menu(shape):
        for splits in range(1, most_splits(shape) + 1 if may_split and can_split(tiling) else 2):
            yield plan_with(tiling, shape, splits, multiprocessors)


@functools.lru_cache(maxsize=1024)
def choose(shape: Shape, multiprocessors: int, split_cycles: float | None) -> Plan:
    """`split_cycles` is the fixed price of splitting the depth, or None where that is not possible."""

    def cost(plan: Plan) -> float:
        return cycles(plan, shape, multiprocessors) + ((split_cycles or 0) if plan.splits > 1 else 0)

    return min(candidates(shape, multiprocessors, split_cycles is not None), key=cost)
