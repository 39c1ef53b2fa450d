"""Read what Dynamo recorded on a graph's nodes."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.fx.node import map_arg

LEFT_BECAUSE = "encfuse_left_because"
FROZEN = "encfuse_frozen"
SKIPPED = "encfuse_skipped"  # on the output: what is not computed, for the report
GROUP = "encfuse_group"  # of a product, as the `precision` option names them


def value(argument: Any) -> Any:
    """The argument, with its nodes replaced by their example values."""
    return map_arg(argument, lambda node: node.meta.get("example_value"))


def evaluate(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a node's target, which is a function or the name of a method."""
    fakes = (x for x in tensors_in(args) if isinstance(x, FakeTensor))
    # As in Dynamo: without the Python dispatcher, some of ATen's composite ops refuse symbolic sizes.
    mode = next((x.fake_mode for x in fakes), None)
    nothing = contextlib.nullcontext()
    with torch.no_grad(), mode or nothing, enable_python_dispatcher() if mode else nothing:
        return (
            getattr(args[0], target)(*args[1:], **kwargs)
            if isinstance(target, str)
            else target(*args, **kwargs)
        )


def refresh(node: Node) -> None:
    """Work out the node's example value again, from those that its operands have now."""
    node.meta["example_value"] = evaluate(node.target, value(node.args), value(node.kwargs))


def nodes_in(arguments: Any) -> list[Node]:
    nodes: list[Node] = []
    map_arg(arguments, nodes.append)
    return nodes


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta.get("example_value"), Tensor)


def storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def constant(argument: Any) -> float | None:
    """A Python number's value. Dynamo may have made it symbolic; asking for it installs a guard."""
    number = value(argument)
    if isinstance(number, torch.SymFloat | torch.SymInt) and not free_unbacked_symbols(number):
        return float(number)
    return float(number) if isinstance(number, int | float) else None


def hint(size: Any) -> int:
    """A size as it was traced, without a guard."""
    traced: Any = size.node.hint if isinstance(size, torch.SymInt) else size
    return int(traced)


def axis(dim: Any, tensor: Any) -> int | None:
    """A dimension of a node's tensor, counted from the end: the last is -1."""
    rank: int = value(tensor).dim()
    dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    return dim % rank - rank if isinstance(dim, int) and rank else None


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(statically_known_true(x == y) for x, y in zip(a, b, strict=True))


def same_layout(a: Tensor, b: Tensor) -> bool:
    return same_sizes(a.shape, b.shape) and all(
        statically_known_true(size == 1) or statically_known_true(x == y)
        for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def read_once(*nodes: Node) -> bool:
    return all(len(node.users) == 1 for node in nodes)


def read_only_by(nodes: Iterable[Node], readers: Iterable[Node]) -> bool:
    allowed = set(readers)
    return all(allowed.issuperset(node.users) for node in nodes)


def module_path(node: Node) -> str:
    """The innermost module that ran the node, as `named_modules` would call it."""
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return ""
    source: str = next(reversed(stack.values()))[0]
    path = source.partition("]")[2].replace("._modules['", ".").replace("']", "")
    return path.lstrip(".")
