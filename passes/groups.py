"""Tell the products of a layer apart by where their values come from and go."""

from collections.abc import Iterable
from typing import Any

from torch.fx import Node

from encfuse.ops.attention import Attention
from encfuse.ops.gated_linear import GatedLinear
from encfuse.ops.linear import Linear
from encfuse.ops.op import OPS
from encfuse.ops.qkv_heads import QkvHeads
from encfuse.ops.window_attention import WindowAttention
from encfuse.passes.nodes import GROUP, tensors_in, value
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import match, op_arguments

PRODUCTS = (Linear, GatedLinear, QkvHeads)
ATTENTIONS = (Attention, WindowAttention)


def _is_product(node: Node) -> bool:
    return OPS.get(node.target) in PRODUCTS


def _attended(node: Node) -> list[Any]:
    """The operands of attention, or of one of its products if those were left to Inductor."""
    if OPS.get(node.target) in ATTENTIONS or match(node, "scaled_dot_product_attention"):
        return node.all_input_nodes[:3]
    return node.all_input_nodes if match(node, "matmul") and value(node).dim() == 4 else []


def _origins(operands: Iterable[Node], through_norms: bool) -> set[Node]:
    """The nearest products and attentions that these are made from."""
    found, seen, pending = set(), set(), list(operands)
    while pending:
        if (node := pending.pop()) in seen or not tensors_in(value(node)):
            continue
        seen.add(node)
        if _is_product(node) or _attended(node):
            found.add(node)
        elif through_norms or node.target not in OPS:
            pending += node.all_input_nodes
    return found


def product_operands(node: Node) -> tuple[list[Node], Node]:
    """The inputs of a product, and its first weight."""
    arguments = op_arguments(node)
    if "inputs" in arguments:
        return list(arguments["inputs"]), arguments["weights"][0]
    return [arguments["input"]], arguments["weight"]


def _may_be_up(node: Node) -> bool:
    if not _is_product(node) or node.meta.get(GROUP, "mlp_up") != "mlp_up":
        return False
    columns, depth = value(product_operands(node)[1]).shape
    return bool(columns >= depth)


def label(node: Node, _: Rewriter) -> None:
    """Attention goes with its Q, K and V, unless the model itself widens them."""
    if operands := _attended(node):
        for origin in filter(_is_product, _origins(operands, through_norms=True)):
            origin.meta.setdefault(GROUP, "qkv")
            if tensors_in(value(origin))[0].dtype == value(node).dtype:
                node.meta[GROUP] = "qkv"
    elif _is_product(node):
        inputs = product_operands(node)[0]
        if any(map(_attended, _origins(inputs, through_norms=True))):
            node.meta[GROUP] = "attention_out"
            return
        for origin in filter(_may_be_up, _origins(inputs, through_norms=False)):
            origin.meta[GROUP], node.meta[GROUP] = "mlp_up", "mlp_down"
