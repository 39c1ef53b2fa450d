"""Turn the graph of a windowed model at one image size into a graph for any size.

Once windows and patch merging are fused, a size is left only in those ops' arguments and in reshapes. At a
well chosen size, the number there tells which side of which stage it is.
"""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from encfuse.ops.layout import ceil_div
from encfuse.ops.op import OPS
from encfuse.passes.nodes import value
from encfuse.passes.spellings import match

_REDUCTIONS = (1, 4, 8, 16, 32)  # of the image's side, by the patches and then by each stage
_SIDES = ("height", "width")


def _stage_sides(side: int) -> list[int]:
    return [ceil_div(side, reduction) for reduction in _REDUCTIONS]


def telling_size(window: int) -> tuple[int, int]:
    """Every stage has odd sides of several windows and a bit, so all padding is there. No side recurs."""
    candidates = itertools.count(1, 2 * _REDUCTIONS[-1])
    sides = (x for x in candidates if all(side > window and side % window for side in _stage_sides(x)))
    height = next(sides)
    return height, next(x for x in sides if not {*_stage_sides(x)} & {*_stage_sides(height)})


def _stages(graph: Graph, side: Node) -> Iterator[Node]:
    """Step by step, as the ops divide, so that symbolic sizes are plainly equal."""
    yield side
    for before, after in itertools.pairwise(_REDUCTIONS):
        rounded_up = graph.call_function(operator.add, (side, after // before - 1))
        yield (side := graph.call_function(operator.floordiv, (rounded_up, after // before)))


def _measure(graph: Graph, pixels: Node) -> tuple[Node, dict[int, Node]]:
    """Nodes for the batch, and for each stage's height, width and area by their traced values."""
    batch, *sides = (graph.call_method("size", (pixels, dim)) for dim in (0, 2, 3))
    numbers = (_stage_sides(side) for side in value(pixels).shape[2:])
    sizes: dict[int, Node] = {}
    for height, width, *nodes in zip(*numbers, *(_stages(graph, side) for side in sides), strict=True):
        area = graph.call_function(operator.mul, tuple(nodes))
        sizes |= {height: nodes[0], width: nodes[1], height * width: area}
    return batch, sizes


def generalise(graph: Graph, pixels: Node) -> None:
    """Edit a rewritten graph that was traced at `telling_size`. This is a guess, which the caller checks."""
    inputs, body = graph.find_nodes(op="placeholder"), [x for x in graph.nodes if x.op != "placeholder"]
    with graph.inserting_before(body[0]):
        batch, sizes = _measure(graph, pixels)
    for symbol in (node for node in inputs if isinstance(value(node), torch.SymInt)):
        symbol.replace_all_uses_with(batch)

    def measured(argument: Any) -> Any:
        return map_aggregate(argument, lambda x: sizes.get(x, x) if type(x) is int else x)

    from_pixels = {pixels}
    for node in body:
        if from_pixels.isdisjoint(node.all_input_nodes):
            continue
        from_pixels.add(node)
        if node.target in OPS:
            names = (argument.name for argument in node.target._schema.arguments)
            named = zip(names, node.args, strict=False)
            node.args = tuple(measured(x) if name in _SIDES else x for name, x in named)
        elif match(node, "reshape") or node.target == "unflatten":
            node.args = measured(node.args)
