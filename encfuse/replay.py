"""Replay a compiled graph as a CUDA graph, for each set of weights and each shape that recurs."""

import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from encfuse import analysis, capture
from encfuse.passes.nodes import is_tensor, tensors_in, value
from encfuse.weights import selector

_log = logging.getLogger("encfuse")

# Copying this much in and out takes longer than the host needs to get a direct launch under way.
_MOST_COPIED_BYTES = 256 * 2**20
_SHAPES_REMEMBERED = 4096


class Replay:
    def __init__(self, graph: Graph, weight_indices: Sequence[int], memory_cap: float) -> None:
        self._memory_cap = memory_cap
        placeholders = graph.find_nodes(op="placeholder")
        used = [index for index, node in enumerate(placeholders) if node.users and is_tensor(node)]
        self._input_indices = sorted(set(used) - set(weight_indices))
        self._inputs = selector(self._input_indices)
        self._numbers = selector([index for index, node in enumerate(placeholders) if not is_tensor(node)])

        inputs = value(self._inputs(placeholders))
        outputs = tensors_in(value(graph.output_node().args))
        self._device = outputs[0].device
        self._shapes_vary = any(tensor._has_symbolic_sizes_strides for tensor in inputs)
        traced_bytes = max(sum(map(analysis.traced_bytes, inputs)), 1)
        self._peak_per_input_byte = analysis.peak_bytes(graph) / traced_bytes
        self._copied_per_input_byte = 1 + sum(map(analysis.traced_bytes, outputs)) / traced_bytes

        self._pools: dict[tuple[int, ...], capture.Pool] = {}
        self._watchers: dict[tuple[int, ...], list[Any]] = {}
        self._sightings: dict[int, int] = {}

    def __call__(self, compiled: Callable[..., Any], args: Sequence[Any], weights: tuple[Tensor, ...]) -> Any:
        if torch._C._cuda_isCurrentStreamCapturing():
            return compiled(*args)
        addresses = tuple(map(Tensor.data_ptr, weights))
        inputs = self._inputs(args)
        key = self._numbers(args)
        if self._shapes_vary:
            key += tuple((tensor.shape, tensor.stride()) for tensor in inputs)
        pool = self._pools.get(addresses)
        if pool and (graph := pool.graphs.get(key)):
            return pool.run(graph, inputs)

        # The direct call also loads kernels and makes library handles, which a capture must not do.
        outputs = compiled(*args)
        if self._is_second_sighting(hash((addresses, key))) and self._is_worthwhile(inputs):
            self._capture(pool or self._new_pool(addresses, weights), key, compiled, args, addresses)
        return outputs

    def _is_second_sighting(self, call: int) -> bool:
        if len(self._sightings) >= _SHAPES_REMEMBERED:
            self._sightings.clear()
        self._sightings[call] = count = self._sightings.get(call, 0) + 1
        return count == 2

    def _is_worthwhile(self, inputs: Sequence[Tensor]) -> bool:
        input_bytes = max(sum(map(capture.span_bytes, inputs)), 1)
        if input_bytes * self._copied_per_input_byte > _MOST_COPIED_BYTES:
            _log.info("launching directly: the batch is too large to gain from a CUDA graph")
            return False
        if capture.bytes_held(self._device) + input_bytes * self._peak_per_input_byte > self._memory_cap:
            _log.info("launching directly: a CUDA graph would exceed graph_memory_mb")
            return False
        return True

    def _new_pool(self, addresses: tuple[int, ...], weights: tuple[Tensor, ...]) -> capture.Pool:
        """The pool goes when any of its weights goes."""
        pools, watchers = self._pools, self._watchers

        def forget(_: Any) -> None:
            pools.pop(addresses, None)
            watchers.pop(addresses, None)
            self._sightings.clear()

        watchers[addresses] = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]
        return pools.setdefault(addresses, capture.Pool(self._device))

    def _capture(
        self,
        pool: capture.Pool,
        key: Any,
        compiled: Callable[..., Any],
        args: Sequence[Any],
        addresses: tuple[int, ...],
    ) -> None:
        def call_with(stand_ins: list[Tensor]) -> Any:
            replaced = dict(zip(self._input_indices, stand_ins, strict=True))
            return compiled(*(replaced.get(index, arg) for index, arg in enumerate(args)))

        try:
            pool.capture(key, call_with, self._inputs(args), frozenset(addresses))
        except RuntimeError as error:  # the call has its answer already, and later ones launch directly
            _log.warning("launching directly: a CUDA graph could not be captured: %s", error)
