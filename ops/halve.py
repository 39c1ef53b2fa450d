"""Launch the kernel of csrc/halve.cuh, which prepares the operands of a large fp32 product."""

import functools
import itertools
from collections.abc import Sequence

from torch import Tensor

from encfuse.ops import driver, rows
from encfuse.ops.kernel import Int, Kernel, Matrix, Pointer, instance, parameters
from encfuse.ops.layout import ceil_div, round_up

MAX_DEPTH = rows.MAX_WIDTH
STAGE_DEPTH = 64
_MOST = 6
_Params = parameters(
    matrices=Matrix * _MOST, halves=Pointer * _MOST, rows=Int * _MOST, end_blocks=Int * _MOST, depth=Int
)


@functools.cache
def _specialise(depth: int) -> tuple[Kernel, int]:
    *sizes, rows_per_block = rows.spread(round_up(depth, STAGE_DEPTH) // 8, 3)
    return Kernel("halve.cuh", instance("Halve", *sizes), _Params), rows_per_block


def kernel(depth: int) -> Kernel:
    return _specialise(depth)[0]


def describe(matrix: Tensor, ceilings: Tensor | None = None) -> Matrix:
    return Matrix(matrix.data_ptr(), matrix.stride(0), driver.address(ceilings))


def launch(matrices: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the halves and the ceilings of each matrix. One that is listed again is done once."""
    distinct = list({id(matrix): matrix for matrix in matrices}.values())
    depth = matrices[0].shape[1]
    kernel, rows_per_block = _specialise(depth)
    halves = {id(x): driver.scratch(x, (len(x), round_up(depth, STAGE_DEPTH))) for x in distinct}
    ceilings = {id(x): driver.scratch(x, (len(x),)) for x in distinct}
    ends = tuple(itertools.accumulate(ceil_div(len(x), rows_per_block) for x in distinct))
    params = _Params(
        tuple(map(describe, distinct, ceilings.values())),
        tuple(map(Tensor.data_ptr, halves.values())),
        tuple(map(len, distinct)),
        ends,
        depth,
    )
    driver.launch(kernel, params, matrices[0].device, ends[-1])
    return [halves[id(x)] for x in matrices], [ceilings[id(x)] for x in matrices]
