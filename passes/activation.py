"""Recognise activations, as one call or written out in arithmetic."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from encfuse.ops.product import ACTIVATIONS
from encfuse.ops.quick_gelu import QuickGelu
from encfuse.passes.nodes import constant, is_tensor, read_only_by, value
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import match

# Formulas made of these are analytic, so two that agree along a stretch of the line agree everywhere.
_ANALYTIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "erf": torch.erf,
}
_LONGEST_FORMULA = 12


@dataclass
class Activation:
    kind: str
    input: Node
    readers: list[Node]  # the nodes that compute it


def _identify(input: Node, formula: list[Node]) -> str | None:
    with unset_fake_temporarily():
        points = torch.linspace(-12, 12, 98, dtype=torch.float64, device="cpu")
        values: dict[Any, Any] = {input: points}
        for node in formula:
            call = match(node, *_ANALYTIC)
            assert call
            operands = [getattr(call, name) for name in ("input", "other") if hasattr(call, name)]
            numbers = [values[x] if is_tensor(x) else constant(x) for x in operands]
            if any(number is None for number in numbers):
                return None
            values[node] = _ANALYTIC[call.name](*numbers)
        for kind in ("silu", "quick_gelu", "gelu_tanh", "gelu"):
            if torch.allclose(values[formula[-1]], ACTIVATIONS[kind](points), rtol=1e-8, atol=1e-8):
                return kind
    return None


def match_activation(node: Node) -> Activation | None:
    if call := match(node, "relu", "silu"):
        return Activation(call.name, call.input, [node])
    if call := match(node, "gelu"):
        return Activation("gelu_tanh" if call.approximate == "tanh" else "gelu", call.input, [node])
    if not (match(node, "mul", "div") and is_tensor(node)):
        return None
    # Walk back, latest node first, until everything hangs on one tensor.
    formula: list[Node] = []
    pending = {node}
    while len(formula) < _LONGEST_FORMULA and match(latest := max(pending), *_ANALYTIC):
        formula.insert(0, latest)
        pending = pending - {latest} | set(filter(is_tensor, latest.all_input_nodes))
        if len(pending) == 1 and len(formula) > 1 and read_only_by(formula[:-1], formula):
            (input,) = pending
            if value(input).dtype == value(node).dtype and (kind := _identify(input, formula)):
                return Activation(kind, input, formula)
    return None


def recognise_quick_gelu(node: Node, rewriter: Rewriter) -> None:
    """`x * sigmoid(1.702 * x)` -> `quick_gelu(x)`, where no matrix product has taken it."""
    activation = match_activation(node)
    if activation and activation.kind == "quick_gelu":
        rewriter.replace(node, rewriter.emit(QuickGelu, input=activation.input))
