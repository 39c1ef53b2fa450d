"""Tidy symbolic sizes, so that asking a tensor for its shape does not count as reading it."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.fx.node import map_arg

from encfuse.passes.nodes import is_tensor, value
from encfuse.passes.spellings import match


def fix_image_sizes(graph: Graph) -> None:
    """A window map is recognised at one height and width, so the graph is fixed to those, with guards."""
    gathers = (call for node in graph.nodes if (call := match(node, "getitem")) and is_tensor(call.index))
    if not any(is_tensor(call.input) and value(call.input).dim() == 2 for call in gathers):
        return  # no table of biases, so no windows
    partitions = (
        node for node in graph.nodes if match(node, "reshape") and is_tensor(node) and value(node).dim() == 6
    )
    symbols = {symbol for node in partitions for symbol in free_symbols(list(value(node).shape[1:]))}
    sizes = (value(node) for node in graph.find_nodes(op="placeholder"))
    if [
        int(size)
        for size in sizes
        if isinstance(size, torch.SymInt) and symbols.intersection(free_symbols(size))
    ]:
        warnings.warn(
            "encfuse compiles a windowed model once for each image size, and Dynamo is slow to trace "
            "symbolic sizes. Pass dynamic=False to torch.compile.",
            stacklevel=1,
        )


def as_arguments(shape: Sequence[Any], graph: Graph) -> list[Any]:
    """Each size as a number, or as the input of the graph that holds it, or else as -1."""
    if not free_symbols(list(shape)):
        return list(map(int, shape))
    inputs = {
        value(x).node.expr: x
        for x in graph.find_nodes(op="placeholder")
        if isinstance(value(x), torch.SymInt)
    }
    return [inputs.get(size.node.expr, -1) if free_symbols(size) else int(size) for size in shape]


def _substitute(node: Node, replacement: Any) -> None:
    for reader in list(node.users):
        reader.args, reader.kwargs = map_arg(
            (reader.args, reader.kwargs), lambda x: replacement if x is node else x
        )


def fold_sizes(graph: Graph) -> None:
    """A size becomes a number if it is one, and otherwise the first node that has its value."""
    first: dict[Any, Node] = {}
    kinds = int | torch.SymInt | torch.Size
    sizes = [x for x in graph.nodes if isinstance(value(x), kinds) and not free_unbacked_symbols(value(x))]
    for node in sizes:
        size = value(node)
        if isinstance(size, torch.Size) or any(reader.op == "output" for reader in node.users):
            continue
        if not free_symbols(size):
            _substitute(node, size if isinstance(size, int) else int(size))
        elif (earlier := first.setdefault(size.node.expr, node)) is not node:
            _substitute(node, earlier)
    for node in reversed(sizes):
        if node.op.startswith("call") and not node.users:
            graph.erase_node(node)
