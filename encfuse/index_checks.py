"""Make a graph harmless on any input, so that it can be launched before it is known to be the right one.

An index out of range ends the CUDA context. So indices that come from the inputs are clamped, and whether
they had to be becomes a last output, which is asserted only once the result is to be used. That also
refuses a negative token id, as PyTorch does; Inductor would count it from the end.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from encfuse import analysis
from encfuse.ops.pool_tokens import PoolTokens
from encfuse.passes.nodes import evaluate, is_tensor, value
from encfuse.passes.spellings import match, match_op


def _follow_inputs(graph: Graph) -> set[Node]:
    """The nodes whose values depend on those of an input that is not a weight."""
    inputs = graph.find_nodes(op="placeholder")
    dependent = {node for node in inputs if is_tensor(node) and not analysis.is_weight(node)}
    for node in graph.nodes:
        if not isinstance(value(node), torch.SymInt) and dependent.intersection(node.all_input_nodes):
            dependent.add(node)
    return dependent


def _lookup(node: Node) -> tuple[Node, Any] | None:
    """The index operand of a node that looks up rows, and the number of rows."""
    if call := match(node, "embedding"):
        return call.input, value(call.weight).shape[0]
    if call := match(node, "one_hot"):
        return call.input, value(call.num_classes)
    if pooling := match_op(node, PoolTokens):
        return pooling["index"], value(pooling["pools"])
    return None


def _picks_by_argmax(node: Node, indices: Sequence[Node]) -> bool:
    """`x[rows, y.argmax(-1)]` stays in range if `y` is no longer than `x`."""
    call = match(node, "getitem")
    if not call or not isinstance(call.index, tuple) or not all(map(is_tensor, call.index)):
        return False
    return all(
        index.target in ("argmax", torch.argmax)
        and (index.args[1:] or (index.kwargs.get("dim"),))[0] == -1
        and statically_known_true(value(index.args[0]).shape[-1] <= size)
        for index, size in zip(call.index, value(call.input).shape, strict=False)
        if index in indices
    )


def _may_fault(node: Node, indices: Sequence[Node]) -> bool:
    names = {"index", "indices", "target", "offsets"}
    operators = analysis.work_of(node).operators if indices or "assert" in str(node.target) else []
    return any(
        "assert" in x.name() or any(a.name in names and "Tensor" in str(a.type) for a in x._schema.arguments)
        for x in operators
    ) and not _picks_by_argmax(node, indices)


def _integers_among(nodes: Iterable[Node]) -> list[Node]:
    return [x for x in nodes if is_tensor(x) and value(x).dtype in (torch.int32, torch.int64)]


class IndexChecks:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._lookups: list[tuple[Node, Node, int]] = []
        self._others: list[tuple[Node, list[Node]]] = []
        self._clamps_all = True
        dependent, leftovers = _follow_inputs(graph), set(analysis.leftovers(graph))
        for node in filter(dependent.__contains__, graph.nodes):
            indices = _integers_among(filter(dependent.__contains__, node.all_input_nodes))
            if not (lookup := _lookup(node)):
                self._others += [(node, indices)] if node in leftovers else []
            elif isinstance(lookup[1], int) and lookup[1] > 0 and type(value(lookup[0])) is FakeTensor:
                self._lookups += [(node, *lookup)] if lookup[0] in indices else []
            else:
                self._clamps_all = False

    def are_complete(self) -> bool:
        """Whether nothing is left that could fault once `defer` has been called."""
        return self._clamps_all and not any(_may_fault(*other) for other in self._others)

    def _call(self, function: Any, *args: Any) -> Node:
        node = self._graph.call_function(function, args)
        node.meta["example_value"] = evaluate(function, value(args), {})
        return node

    def defer(self) -> bool:
        """Edit the graph, and return whether its outputs must now go through `enforce`."""
        verdicts = []
        for node, index, rows in self._lookups:
            with self._graph.inserting_before(node):
                clamped = self._call(torch.clamp, index, 0, rows - 1)
                verdicts.append(self._call(torch.all, self._call(torch.eq, clamped, index)))
            node.replace_input_with(index, clamped)
        if verdicts:
            output: Any = self._graph.output_node()
            with self._graph.inserting_before(output):
                verdict = functools.reduce(functools.partial(self._call, operator.and_), verdicts)
            output.args = ((*output.args[0], verdict),)
        return bool(verdicts)


def enforce(outputs: Sequence[Any]) -> Sequence[Any]:
    torch._assert_async(outputs[-1], "an index, such as a token id, is out of range")
    return outputs[:-1]
