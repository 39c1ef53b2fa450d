"""Judge an op's results against its reference."""

import torch
from builders import arguments
from torch.utils._pytree import tree_map

from encfuse.ops import fp8
from encfuse.passes.nodes import tensors_in
from encfuse.testing import ERROR_RATIO, worst_row_error


def widened(argument):
    if isinstance(argument, torch.dtype):
        return torch.float64
    is_widened = torch.is_tensor(argument) and argument.is_floating_point() and argument.dtype != fp8.DTYPE
    return argument.double() if is_widened else argument


def exact_result(call):
    """In fp64. An FP8 result is left unrounded, since a number near a tie may go either way."""
    wide = type(call)(*tree_map(widened, arguments(call)))
    return wide.unrounded() if hasattr(wide, "unrounded") else wide.reference()


def defined_values(call, result):
    """The live rows of each output, out of FP8."""
    tensors = tensors_in(result)
    tensors = [fp8.dequantise(*tensors)] if tensors[0].dtype == fp8.DTYPE else tensors
    if getattr(call, "offsets", None) is not None:
        return [tensors[0].transpose(1, 2).flatten(0, 1)[: call.offsets[-1]]]
    if getattr(call, "live_rows", None) is not None:
        return [x.flatten(0, next(call.tensors()).dim() - 2)[: call.live_rows] for x in tensors]
    return tensors


def errors(call):
    """For each output, the worst row of the op and that of PyTorch in the same dtype."""
    results = call.overload(*arguments(call)), call.reference(), exact_result(call)
    triples = zip(*(defined_values(call, result) for result in results), strict=True)
    return [
        (worst_row_error(actual, exact), worst_row_error(plain, exact)) for actual, plain, exact in triples
    ]


def fp8_allowance(call):
    """The references sum in fp32, and Hopper sums FP8 products in about 14 bits."""
    return 0 if getattr(call, "scales", None) is None else 2**-7


def assert_matches_reference(call):
    for ours, plain in errors(call):
        assert ours - fp8_allowance(call) <= ERROR_RATIO * plain < 0.5
