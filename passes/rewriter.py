"""Edit a graph. Every edit keeps the shape, dtype and strides of the value that it replaces."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from encfuse.ops.op import OPS, Op
from encfuse.passes import spellings
from encfuse.passes.nodes import (
    FROZEN,
    GROUP,
    LEFT_BECAUSE,
    SKIPPED,
    evaluate,
    is_tensor,
    nodes_in,
    same_layout,
    storage,
    value,
)
from encfuse.passes.settings import Settings
from encfuse.passes.sizes import as_arguments

GRAD_ENABLED = "encfuse_grad_enabled"
AUTOCAST_REGIONS = "encfuse_autocast_regions"  # the arguments of those that the graph has entered
_INHERITED = ("nn_module_stack", "stack_trace", "source_fn_stack", GROUP, GRAD_ENABLED, AUTOCAST_REGIONS)


class Decline(Exception):
    """A pattern was found and cannot be rewritten. The message tells the user why."""


class Rewriter:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.graph = graph
        self.settings = settings
        self._cursor: Node = next(iter(graph.nodes))
        self._created: list[Node] = []
        self._shared: dict[Any, Node] = {}

    def apply(self, rule: "Rule") -> None:
        """Offer each node to the rule, in order. New nodes go before the node on offer."""
        for node in list(self.graph.nodes):
            if node._erased or node.op not in ("call_function", "call_method") or FROZEN in node.meta:
                continue
            self._cursor = node
            try:
                rule(node, self)
            except Decline as reason:
                node.meta.setdefault(LEFT_BECAUSE, str(reason))
            while self._created:
                if not (created := self._created.pop())._erased and not created.users:
                    self.graph.erase_node(created)

    def move_before(self, node: Node) -> None:
        self._cursor = node

    @contextlib.contextmanager
    def keeping_place(self) -> Iterator[None]:
        cursor = self._cursor
        yield
        self._cursor = cursor

    def _insert(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], example: Any) -> Node:
        with self.graph.inserting_before(self._cursor):
            kind = "call_method" if isinstance(target, str) else "call_function"
            node = self.graph.create_node(kind, target, args, kwargs)
        node.meta.update({key: self._cursor.meta[key] for key in _INHERITED if key in self._cursor.meta})
        node.meta["example_value"] = example
        self._created.append(node)
        return node

    def call(self, target: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Node:
        """Add a PyTorch function or method, for Inductor to compile."""
        with torch._C._DisableAutocast():  # it may be off at this node, and its casts are spelled out
            return self._insert(target, args, kwargs, evaluate(target, value(args), value(kwargs)))

    def size(self, tensor: Node, dim: int) -> Any:
        """As a number, or else as a node, which does not read the tensor if an input has the same size."""
        size = value(tensor).shape[dim]
        (known,) = as_arguments([size], self.graph)
        return self.call("size", tensor, dim) if known == -1 else known

    def arange(self, end: Any, like: Node) -> Node:
        """On the device of another tensor."""
        with value(like).fake_mode:
            return self.call(torch.arange, end, device=value(like).device)

    def note_skipped(self, what: str) -> None:
        meta = self.graph.output_node().meta
        meta[SKIPPED] = (*meta.get(SKIPPED, ()), what)

    def redo(self, move: SimpleNamespace, source: Node) -> Node:
        """Rearrange another tensor in the same way. Its layout may not allow a `view`."""
        args, kwargs = map_arg((move.node.args, move.node.kwargs), lambda x: source if x is move.input else x)
        return self.call("reshape" if move.node.target == "view" else move.node.target, *args, **kwargs)

    def shared(self, target: Callable[..., Any] | str, *args: Any) -> Node:
        """Like `call`, but computed once however many layers ask for it, and as early as it can be."""
        known = self._shared.get((target, args))
        if known is None or known._erased or known > self._cursor:
            latest = max(x for x in args if isinstance(x, Node))
            with self.keeping_place():
                self.move_before(self._first_place_after(latest))
                known = self._shared[target, args] = self.call(target, *args)
            known.meta["nn_module_stack"] = latest.meta.get("nn_module_stack", {})
        return known

    def _first_place_after(self, operand: Node) -> Node:
        """In the cursor's grad mode."""
        place = operand.next
        while place < self._cursor and (
            place.op == "placeholder"
            or place.target is torch._C._set_grad_enabled
            or place.meta[GRAD_ENABLED] != self._cursor.meta[GRAD_ENABLED]
        ):
            place = place.next
        return place

    def cast(self, node: Any, dtype: torch.dtype) -> Any:
        """The tensor, if there is one, in this dtype."""
        if node is None or value(node).dtype == dtype:
            return node
        narrow = spellings.beneath_widening(node)
        return narrow if value(narrow).dtype == dtype else self.shared("to", node, dtype)

    def emit(self, op: type[Op[Any]], **arguments: Any) -> Node:
        """Add one of our ops, or decline if no kernel would take it."""
        call: Any = op(**map_arg(arguments, spellings.beneath_layout))
        args = tuple(getattr(call, field.name) for field in dataclasses.fields(call))
        if not all(operand < self._cursor for operand in nodes_in(args)):
            raise Decline("an operand is computed too late")
        example = op(*value(args))
        if self._cursor.meta[GRAD_ENABLED] and any(tensor.requires_grad for tensor in example.tensors()):
            raise Decline("an operand requires gradients")
        try:
            example.check()
            example.check_kernel()
        except (TypeError, ValueError) as error:
            raise Decline(f"encfuse.{op.name}: {error}") from None
        with torch.no_grad():
            return self._insert(op.overload, args, {}, example.allocate())

    def pick(self, results: Node, index: int) -> Node:
        return self._insert(operator.getitem, (results, index), {}, value(results)[index])

    def paired_results(self, old: Node, new: Node) -> list[tuple[Node, Node]]:
        """Each result of one op that is read, with the same result of another."""
        picks: Any = old.users
        return [(old, new)] if is_tensor(old) else [(x, self.pick(new, x.args[1])) for x in picks]

    def replace(self, old: Node, new: Node) -> None:
        before, after = value(old), value(new)
        if isinstance(before, Tensor):
            if before.dtype != after.dtype:
                raise Decline(f"the result is {before.dtype} and the operands are {after.dtype}")
            if before.shape != after.shape:
                raise Decline("an operand is broadcast to a larger result")
            if not same_layout(before, after):
                new = self._restride(old, new)
        old.replace_all_uses_with(new)
        self.erase(old)

    def laid_out_as(self, like: Node, node: Node) -> Node:
        layout = value(like)
        return self.call(
            spellings.restride, node, tuple(sorted(range(layout.dim()), key=layout.stride, reverse=True))
        )

    def _restride(self, old: Node, new: Node) -> Node:
        """Our ops, and readers that only rearrange `old`, move to `new`. Others get a copy in its layout."""
        cursor, copy = self._cursor, self.laid_out_as(old, new)
        for reader in list(old.users):
            if reader.target in OPS:
                reader.replace_input_with(old, new)
            elif _takes_any_layout(reader) and reader.args[:1] == (old,):
                self._cursor = reader
                rebuilt = self.call(reader.target, new, *reader.args[1:], **reader.kwargs)
                self.replace(reader, new if value(rebuilt) is value(new) else rebuilt)
        while cursor._erased:
            cursor = cursor.next
        self._cursor = cursor
        return copy

    def erase(self, node: Node) -> None:
        """Remove a node that has no reader, and whatever known, pure nodes only it read."""
        unread = [node]
        while unread:
            if (node := unread.pop())._erased:
                continue
            inputs = node.all_input_nodes
            if self._cursor is node:
                self._cursor = node.next
            self.graph.erase_node(node)
            unread += (
                x for x in inputs if not x.users and (spellings.spelled(x) or x.target in OPS or _is_size(x))
            )


def _takes_any_layout(node: Node) -> bool:
    if call := spellings.match(node, "reshape", "flatten"):
        return storage(value(node)) != storage(value(call.input)) and node.target != "view"
    return bool(spellings.match(node, "transpose", "permute", "contiguous"))


def _is_size(node: Node) -> bool:
    return (
        node.op != "placeholder"
        and FROZEN not in node.meta
        and isinstance(value(node), torch.SymInt | torch.Size)
    )


type Rule = Callable[[Node, Rewriter], None]
