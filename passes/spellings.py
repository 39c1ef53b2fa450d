"""One name and one signature for each of the ways in which an operation can be written."""

import operator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from encfuse.ops.op import OPS, Op
from encfuse.passes.nodes import FROZEN, axis, is_tensor, tensors_in, value


@dataclass(frozen=True)
class _Spelling:
    name: str
    parameters: tuple[str, ...]
    defaults: dict[str, Any]


RESHAPES = ("reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
VIEWS = (*RESHAPES, "permute", "transpose", "expand", "getitem")
SPLITS = ("unbind", "chunk", "split")

_SPELLINGS: dict[Any, _Spelling] = {}
_KEYWORD_ALIASES = {"axis": "dim", "self": "input"}


def _spell(name: str, parameters: str, *more_targets: Any, **defaults: Any) -> None:
    """A name stands for the method and the functions so called. `*rest` takes a sequence, or its items."""
    functions = (getattr(module, name, None) for module in (torch, F, operator))
    for target in (name, *filter(callable, functions), *more_targets):
        _SPELLINGS[target] = _Spelling(name, (*parameters.split(), *defaults), defaults)


def restride(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """A copy whose dimensions lie in memory in this order, outermost first."""
    inverse = [order.index(dim) for dim in range(len(order))]
    return tensor.permute(order).contiguous().permute(inverse)


_spell("add", "input other", "__add__", "__radd__", alpha=1)
_spell("sub", "input other", "__sub__", alpha=1)
_spell("mul", "input other", "__mul__", "__rmul__")
_spell("div", "input other", "__truediv__", operator.truediv, rounding_mode=None)
_spell("pow", "input other", "__pow__")
_spell("and", "input other", "__and__", operator.and_, "logical_and", torch.logical_and)
_spell("invert", "input", "__invert__", "logical_not", torch.logical_not)
_spell("le", "input other", "__le__")
_spell("ge", "input other", "__ge__")
_spell("matmul", "input other", "__matmul__")
for _unary in ("sigmoid", "tanh", "erf", "neg", "rsqrt", "square", "item", "clone"):
    _spell(_unary, "input")
for _cast in ("float", "half", "bfloat16", "bool"):
    _spell(_cast, "input")
_spell("clamp", "input", "clip", torch.clip, min=None, max=None)
_spell("mean", "input dim", keepdim=False, dtype=None)
_spell("rms_norm", "input normalized_shape", weight=None, eps=None)
_spell("one_hot", "input num_classes")
_spell("masked_fill", "input mask value")
_spell("gelu", "input", approximate="none")
_spell("relu", "input", inplace=False)
_spell("silu", "input", inplace=False)
_spell("where", "condition input other")
del _SPELLINGS["where"]  # the method takes its arguments in another order

_spell("linear", "input weight", bias=None)
_spell("conv2d", "input weight", bias=None, stride=1, padding=0, dilation=1, groups=1)
_spell("layer_norm", "input normalized_shape", weight=None, bias=None, eps=1e-5, cudnn_enable=True)
_spell("softmax", "input dim", dtype=None)
_SPELLINGS[F.softmax] = _Spelling(
    "softmax", ("input", "dim", "_stacklevel", "dtype"), {"_stacklevel": 3, "dtype": None}
)
_spell(
    "scaled_dot_product_attention",
    "query key value",
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    scale=None,
    enable_gqa=False,
)
_spell(
    "multi_head_attention_forward",
    "query key value embed_dim_to_check num_heads in_proj_weight in_proj_bias bias_k bias_v add_zero_attn "
    "dropout_p out_proj_weight out_proj_bias",
    training=True,
    key_padding_mask=None,
    need_weights=True,
    attn_mask=None,
    use_separate_proj_weight=False,
    q_proj_weight=None,
    k_proj_weight=None,
    v_proj_weight=None,
    static_k=None,
    static_v=None,
    average_attn_weights=True,
    is_causal=False,
)
_spell("dropout", "input", p=0.5, training=True, inplace=False)
_spell(
    "embedding",
    "input weight",
    padding_idx=None,
    max_norm=None,
    norm_type=2.0,
    scale_grad_by_freq=False,
    sparse=False,
)
del _SPELLINGS[torch.embedding]  # takes the weight first

_spell("to", "input *rest", "type", "type_as", device=None, dtype=None, non_blocking=False)
_spell("contiguous", "input", memory_format=torch.contiguous_format)
_spell("restride", "input order", restride)
_spell("reshape", "input *shape", "view")
_spell("expand", "input *shape", "broadcast_to", torch.broadcast_to)
_spell("permute", "input *dims")
_spell("transpose", "input dim0 dim1")
_spell("flatten", "input", start_dim=0, end_dim=-1)
_spell("unflatten", "input dim sizes")
_spell("unsqueeze", "input dim")
_spell("squeeze", "input", dim=None)
_spell("unbind", "input", dim=0)
_spell("chunk", "input chunks", dim=0)
_spell("split", "input sizes", dim=0)
_spell("roll", "input shifts", dims=None)
_spell("pad", "input pad", torch._C._nn.pad, mode="constant", value=None)
_spell("normalize", "input", p=2.0, dim=1, eps=1e-12)
_spell("getitem", "input index", "__getitem__")
_spell("cat", "tensors", torch.concat, dim=0)
_spell("arange", "end", device=None, dtype=None)
_spell("new_ones", "input *shape", device=None, dtype=None)
_spell("new_zeros", "input *shape", device=None, dtype=None)
_spell("zeros", "*shape", device=None, dtype=None)
_spell("tensor", "data", device=None, dtype=None)


def _bind(node: Node, spelling: _Spelling) -> dict[str, Any] | None:
    arguments, positional = dict(spelling.defaults), list(node.args)
    for parameter in spelling.parameters:
        if parameter.startswith("*"):
            is_packed = len(positional) == 1 and isinstance(positional[0], list | tuple)
            rest: Any = positional[0] if is_packed else positional
            arguments[parameter[1:]], positional = tuple(rest), []
        elif positional:
            arguments[parameter] = positional.pop(0)
    keywords = {_KEYWORD_ALIASES.get(name, name): argument for name, argument in node.kwargs.items()}
    arguments |= keywords
    expected = {parameter.lstrip("*") for parameter in spelling.parameters}
    return arguments if not positional and arguments.keys() == expected else None


def spelled(node: Any) -> SimpleNamespace | None:
    """The node's arguments by name, with `.name` and `.node`; None if it is unknown or must be left alone."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method") or FROZEN in node.meta:
        return None
    spelling = _SPELLINGS.get(node.target)
    arguments = _bind(node, spelling) if spelling else None
    if spelling is None or arguments is None:
        return None
    if arguments.get("alpha", 1) != 1 or arguments.get("rounding_mode") or arguments.get("inplace"):
        return None
    return SimpleNamespace(name=spelling.name, node=node, **arguments)


def match(node: Any, *names: str) -> SimpleNamespace | None:
    return spelled(node) if isinstance(node, Node) and spelling_name(node) in names else None


def op_arguments(node: Node) -> dict[str, Any]:
    """The arguments of one of our own ops, by name."""
    return dict(vars(OPS[node.target](*node.args, **node.kwargs)))


def match_op(node: Any, op: type[Op[Any]]) -> dict[str, Any] | None:
    return op_arguments(node) if isinstance(node, Node) and OPS.get(node.target) is op else None


def feeds_only(node: Node, reader: Node) -> bool:
    """Directly, or through nodes that are not our ops."""
    users = [x for x in node.users if x.op == "output" or tensors_in(value(x))]
    return all(x is reader or (x < reader and x.target not in OPS and feeds_only(x, reader)) for x in users)


def spelling_name(node: Node) -> str | None:
    spelling = _SPELLINGS.get(node.target)
    return spelling.name if spelling else None


def either_order(call: SimpleNamespace) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    return (call.input, call.other), (call.other, call.input)


def before_swap(node: Any, *axes: int) -> Node | None:
    """The input of a transpose of these two dimensions, counted from the end."""
    call = match(node, "transpose")
    return call.input if call and {axis(call.dim0, node), axis(call.dim1, node)} == set(axes) else None


def match_zero_pad(node: Any) -> SimpleNamespace | None:
    call = match(node, "pad")
    return call if call and call.mode == "constant" and call.value in (None, 0) else None


def match_cast(node: Any) -> Node | None:
    """The input of a cast between floating-point types, on one device."""
    call = match(node, "to", "float", "half", "bfloat16")
    if not call or not is_tensor(node):
        return None
    before, after = value(call.input), value(node)
    is_cast = before.is_floating_point() and after.is_floating_point() and before.dtype != after.dtype
    return call.input if is_cast and before.device == after.device else None


def beneath_widening(node: Any) -> Any:
    """A value before its cast to fp32, if it has one."""
    call = match(node, "float", "to")
    widens = call and value(node).dtype == torch.float32 and value(node).device == value(call.input).device
    return call.input if call and widens else node


def beneath_layout(node: Any) -> Any:
    """Our ops read any strides, so they take a value from before a copy that only changes its layout."""
    while call := match(node, "contiguous", "restride", "clone"):
        node = call.input
    return node
