"""Check, on every call, that the weights are still laid out as they were traced.

Dynamo skips its guards on a module's parameters while the module's dictionary is unchanged, and
`model.bfloat16()` leaves it unchanged. Turning that off would double the cost of its guards.
"""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule, Interpreter

from encfuse.analysis import copy_graph, is_weight
from encfuse.ops.graph_inputs import selector
from encfuse.ops.layout import VECTOR_BYTES


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride()


def _is_known_to_be_aligned(weight: Tensor) -> bool:
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided
    return is_plain and weight.data_ptr() % VECTOR_BYTES == 0


def _unfused(module: GraphModule) -> Callable[..., Any]:
    """The graph as it is now, without Dynamo's notes on its nodes, which would keep the model alive."""
    graph = copy_graph(module.graph)
    for node in graph.nodes:
        node.meta = {}
    has_attributes = any(node.op in ("get_attr", "call_module") for node in graph.nodes)
    root = GraphModule(module, graph) if has_attributes else nn.Module()
    return lambda *args: Interpreter(root, graph=graph).run(*args)


class _Trace:
    is_current = True


class Weights:
    """The weights among a graph's inputs. Must be made while Dynamo compiles the graph."""

    def __init__(self, module: GraphModule, example_inputs: Sequence[Any]) -> None:
        inputs = module.graph.find_nodes(op="placeholder")
        self.indices = [index for index, node in enumerate(inputs) if is_weight(node)]
        self._select = selector(self.indices)
        self.unfused = _unfused(module)
        self._held = (*module.parameters(), *module.buffers())  # under freezing, Dynamo passes no weights
        self._layouts = [_layout(weight) for weight in self.of(example_inputs)]
        aligned = [_is_known_to_be_aligned(weight) for weight in self.of(example_inputs)]
        self._aligned = selector([at for at, is_aligned in enumerate(aligned) if is_aligned])
        self.cache_tag = "".join(
            f" unaligned {at}" for at, is_aligned in enumerate(aligned) if not is_aligned
        )
        """Inductor compiles for the alignment of weights, and leaves it out of its caches' keys."""
        self._fast_check: Callable[..., bool] = lambda *_: False

        # One weight of each kind, such as the first layer's, sends a change of dtype to a new trace at once.
        sources = (getattr(inputs[index], "_dynamo_source", None) for index in reversed(self.indices))
        for source in {re.sub(r"\d+", "", str(source)): source for source in sources if source}.values():
            install_guard(AttrSource(source, "dtype").make_guard(GuardBuilder.EQUALS_MATCH))
        self._trace = _Trace()
        name = InstructionTranslator.current_tx().output.install_global("__encfuse_trace", self._trace)
        install_guard(AttrSource(GlobalSource(name), "is_current").make_guard(GuardBuilder.CONSTANT_MATCH))

    def of(self, args: Sequence[Any]) -> tuple[Tensor, ...]:
        return self._select(args) + self._held

    def checked_call(
        self, finish: Callable[[Any], Any], compiled: Callable[..., Any], args: Sequence[Any]
    ) -> Any:
        if self.are_as_traced(weights := self.of(args)) and self.are_aligned(weights):
            return finish(compiled(*args))
        return self.unfused(*args)

    def are_aligned(self, weights: Sequence[Tensor]) -> bool:
        """Inductor's kernels would fault on a weight that has lost its alignment since it was traced."""
        if functools.reduce(operator.or_, map(Tensor.data_ptr, self._aligned(weights)), 0) % VECTOR_BYTES:
            self._trace.is_current = False
            return False
        return True

    def are_as_traced(self, weights: tuple[Tensor, ...]) -> bool:
        """If they are not, the next call is traced anew."""
        if self._fast_check(*weights):
            return True
        if [_layout(weight) for weight in weights] != self._layouts:
            self._trace.is_current = False
            return False
        # The fast check also compares the thread's dispatch state, so it is made from a real call.
        self._fast_check = TensorGuards(*weights, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return True
