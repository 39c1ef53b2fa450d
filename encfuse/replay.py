"""Replay a compiled graph as a CUDA graph, for each set of weights and each shape that recurs."""

import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from encfuse import analysis, capture
from encfuse.arguments import Arguments
from encfuse.ops.copy_inputs import span_bytes
from encfuse.ops.lookahead import Lookahead
from encfuse.passes.nodes import is_tensor, tensors_in, value
from encfuse.weights import Weights, selector

_log = logging.getLogger("encfuse")

# Copying this much in and out takes longer than the host needs to get a direct launch under way.
_MOST_COPIED_BYTES = 256 * 2**20
_CALLS_REMEMBERED = 4096

Addresses = tuple[int, ...]


def _addresses(tensors: Sequence[Tensor]) -> Addresses:
    return tuple(map(Tensor.data_ptr, tensors))


@dataclass
class _WeightSet:
    addresses: Addresses
    pool: capture.Pool
    watchers: list[Any]  # weak references to the weights' memory; the set goes when any of it does
    device_frees: int = -1  # when the addresses were last seen to be in use


class Replay:
    def __init__(self, graph: Graph, dynamos_graph: Graph, weights: Weights, memory_cap: float) -> None:
        self._weights = weights
        self._memory_cap = memory_cap
        placeholders = graph.find_nodes(op="placeholder")
        used = [index for index, node in enumerate(placeholders) if node.users and is_tensor(node)]
        self._input_indices = sorted(set(used) - set(weights.indices))
        numbers = [index for index, node in enumerate(placeholders) if not is_tensor(node)]
        # Any one weight tells a model from its twin. Stale indices, unlike stale floats, could fault.
        integers = [index for index in weights.indices if not value(placeholders[index]).is_floating_point()]
        telltales = weights.indices[:1] + integers
        self.arguments = Arguments(
            dynamos_graph, [index for index in weights.indices if index not in telltales]
        )
        self._inputs, self._numbers, self._telltales = (
            selector(self.arguments.positions(indices))
            for indices in (self._input_indices, numbers, telltales)
        )

        inputs = value([placeholders[index] for index in self._input_indices])
        outputs = tensors_in(value(graph.output_node().args))
        self._device = outputs[0].device
        self._shapes_vary = any(tensor._has_symbolic_sizes_strides for tensor in inputs)
        traced_bytes = max(sum(map(analysis.traced_bytes, inputs)), 1)
        self._peak_per_input_byte = analysis.peak_bytes(graph) / traced_bytes
        self._copied_per_input_byte = 1 + sum(map(analysis.traced_bytes, outputs)) / traced_bytes

        self._sets: dict[Addresses, _WeightSet] = {}
        self._likely: dict[Addresses, _WeightSet] = {}
        self._guesses_well = True
        self._sightings: dict[int, int] = {}

    def __call__(self, compiled: Callable[..., Any], passed: Sequence[Any]) -> Any:
        if torch._C._cuda_isCurrentStreamCapturing():
            return self._weights.checked_call(compiled, self.arguments.complete(passed))
        inputs = self._inputs(passed)
        key = self._numbers(passed)
        if self._shapes_vary:
            key += tuple((tensor.shape, tensor.stride()) for tensor in inputs)

        # Fetching and checking every weight is slow, so launch first and check while the GPU works.
        # The launch reads only memory that is still mapped, and a wrong guess is thrown away.
        telltales = _addresses(self._telltales(passed))
        likely, frees, guess = self._likely.get(telltales), capture.device_frees(self._device), None
        if likely and likely.device_frees == frees and (graph := likely.pool.graphs.get(key)):
            guess = likely.pool.run(graph, inputs)
        args = self.arguments.complete(passed)
        weights = self._weights.of(args)
        if not self._weights.are_as_traced(weights):
            return self._weights.checked_call(compiled, args)
        addresses = _addresses(weights)
        if likely and guess is not None:
            if addresses == likely.addresses:
                return guess
            self._guesses_well = False
            self._likely.clear()

        known = self._sets.get(addresses)
        if known and (graph := known.pool.graphs.get(key)):
            if self._guesses_well:
                known.device_frees, self._likely[telltales] = frees, known
            return known.pool.run(graph, inputs)
        if self._is_second_sighting(hash((addresses, key))) and self._is_worthwhile(inputs):
            return self._call_and_capture(compiled, args, known or self._new_set(weights), key)
        return compiled(*args)

    def _is_second_sighting(self, call: int) -> bool:
        if len(self._sightings) >= _CALLS_REMEMBERED:
            self._sightings.clear()
        self._sightings[call] = count = self._sightings.get(call, 0) + 1
        return count == 2

    def _is_worthwhile(self, inputs: Sequence[Tensor]) -> bool:
        input_bytes = max(sum(map(span_bytes, inputs)), 1)
        if input_bytes * self._copied_per_input_byte > _MOST_COPIED_BYTES:
            _log.info("launching directly: the batch is too large to gain from a CUDA graph")
            return False
        if capture.bytes_held(self._device) + input_bytes * self._peak_per_input_byte > self._memory_cap:
            _log.info("launching directly: a CUDA graph would exceed graph_memory_mb")
            return False
        return True

    def _new_set(self, weights: Sequence[Tensor]) -> _WeightSet:
        addresses = _addresses(weights)

        def forget(_: Any) -> None:
            self._sets.pop(addresses, None)
            self._likely.clear()
            self._sightings.clear()

        watchers = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]
        return self._sets.setdefault(addresses, _WeightSet(addresses, capture.Pool(self._device), watchers))

    def _call_and_capture(
        self, compiled: Callable[..., Any], args: Sequence[Any], weights: _WeightSet, key: Any
    ) -> Any:
        def call_with(stand_ins: list[Tensor]) -> Any:
            replaced = dict(zip(self._input_indices, stand_ins, strict=True))
            return compiled(*(replaced.get(index, arg) for index, arg in enumerate(args)))

        # The direct call also loads kernels and makes this thread's library handles, as a capture must not.
        lookahead = Lookahead(frozenset(weights.addresses))
        with lookahead.active(capturing=False):
            outputs = compiled(*args)
        try:
            with lookahead.active(capturing=True):
                weights.pool.capture(key, call_with, [args[index] for index in self._input_indices])
        except RuntimeError as error:
            _log.warning("launching directly: a CUDA graph could not be captured: %s", error)
        return outputs
