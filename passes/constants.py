"""Evaluate the parts of a graph that depend on no input, such as Swin's shift mask."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.node import map_aggregate, map_arg

from encfuse.passes.freeze import written_by
from encfuse.passes.nodes import FROZEN, evaluate, hint, storage, tensors_in, value


def _is_number(node: Node) -> bool:
    return isinstance(value(node), int | torch.SymInt)


def recipe(node: Node) -> list[Node] | None:
    """The nodes that make a constant, in order and with those that fill it in place; None if it is none."""
    needed: set[Node] = set()
    pending = [node]
    writes = {x: set(map(storage, written_by(x))) for x in node.graph.nodes if FROZEN in x.meta}
    while pending:
        step = pending.pop()
        if step in needed or (_is_number(step) and not free_symbols(value(step))):
            continue
        if not step.op.startswith("call") or _is_number(step):
            return None
        needed.add(step)
        pending += step.all_input_nodes
        if FROZEN in step.meta:
            memory = set(map(storage, tensors_in(value(step))))
            pending += (writer for writer, written in writes.items() if memory & written)
    return sorted(needed) if max(needed) is node else None


def evaluate_on_cpu(steps: list[Node]) -> Tensor:
    results: dict[Node, Any] = {}

    def on_cpu(argument: Any) -> Any:
        return torch.device("cpu") if isinstance(argument, torch.device) else argument

    for step in steps:
        arguments = map_arg(
            (step.args, step.kwargs), lambda x: results[x] if x in results else hint(value(x))
        )
        args, kwargs = map_aggregate(arguments, on_cpu)
        results[step] = evaluate(step.target, args, dict(kwargs))
    result: Tensor = results[steps[-1]]
    return result


def erase_if_unread(steps: list[Node]) -> None:
    remaining = [step for step in steps if not step._erased]
    if all(reader in remaining for step in remaining for reader in step.users):
        for step in reversed(remaining):
            step.graph.erase_node(step)
