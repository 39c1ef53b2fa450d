"""Replay a compiled graph as a CUDA graph, for each set of weights and each shape that recurs."""

import gc
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from encfuse import analysis, capture
from encfuse.ops.copies import span_bytes
from encfuse.ops.graph_inputs import selector
from encfuse.ops.lookahead import Lookahead
from encfuse.ops.patch_embed import PatchEmbed
from encfuse.passes.freeze import target_name
from encfuse.passes.nodes import is_tensor, tensors_in, value
from encfuse.passes.spellings import match_op
from encfuse.weights import Weights

_log = logging.getLogger("encfuse")

# Copying this much in and out takes longer than the host needs to get a direct launch under way.
_MOST_COPIED_BYTES = 256 * 2**20
_CALLS_REMEMBERED = 4096

type Addresses = tuple[int, ...]


def _addresses(tensors: Sequence[Tensor]) -> Addresses:
    return tuple(map(Tensor.data_ptr, tensors))


def _signature(inputs: Sequence[Tensor]) -> tuple[Any, ...]:
    return tuple([(type(x), x.dtype, x.get_device(), x.shape, x.stride()) for x in inputs])


def _is_only_gathered(input: Node) -> bool:
    """Whether it is read as pixels by our patch embedding, and in no other way."""
    calls = (match_op(reader, PatchEmbed) for reader in input.users)
    return all(call and [name for name, x in call.items() if x is input] == ["pixels"] for call in calls)


def _convolution_precision() -> str:
    """A capture fixes it, and Dynamo has no guard on it."""
    return torch._C._get_fp32_precision_getter("cuda", "conv")


def _reader_of_constants(graph: Graph, floats: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """For what a capture fixes besides the tensors' layouts, from a call's arguments."""
    placeholders = graph.find_nodes(op="placeholder")
    numbers = selector([at for at, node in enumerate(placeholders) if not is_tensor(node)])
    convolves = any("conv" in target_name(node) for node in analysis.leftovers(graph))
    if not (floats or convolves):
        return numbers
    # As text, a NaN equals itself, and the two zeros differ.
    return lambda args: (
        *numbers(args),
        *[args[at].item().hex() for at in floats],
        convolves and _convolution_precision(),
    )


@dataclass
class _WeightSet:
    addresses: Addresses
    pool: capture.Pool
    watchers: list[Any]  # weak references to the weights' memory; the set goes when any of it does
    witnesses: list[Any]  # likewise: of all indices, and of one weight in each of the driver's mappings
    witnessed: list[int]

    def can_be_read(self) -> bool:
        """Stale floats give a result that is thrown away. Unmapped memory and stale indices would fault.

        A mapping stays for as long as anything in it does.
        """
        return [witness().data_ptr() for witness in self.witnesses] == self.witnessed


class Replay:
    def __init__(
        self, graph: Graph, weights: Weights, memory_cap: float, finish: Callable[[Any], Any]
    ) -> None:
        """`finish` is applied to the outputs of every call, and not to those of a wrong guess."""
        self._finish = finish
        self._weights = weights
        self._memory_cap = memory_cap
        placeholders = graph.find_nodes(op="placeholder")
        used = [index for index, node in enumerate(placeholders) if node.users and is_tensor(node)]
        floats = [index for index in used if analysis.is_wrapped_float(placeholders[index])]
        self.input_indices = sorted(set(used) - {*weights.indices, *floats})
        self._inputs = selector(self.input_indices)
        self._uncopied = {
            at for at, index in enumerate(self.input_indices) if _is_only_gathered(placeholders[index])
        }
        self._numbers = _reader_of_constants(graph, floats)

        inputs = value([placeholders[index] for index in self.input_indices])
        outputs = tensors_in(value(graph.output_node().args))
        self._device = outputs[0].device
        traced_bytes = max(sum(map(analysis.traced_bytes, inputs)), 1)
        self._peak_per_input_byte = analysis.peak_bytes(graph) / traced_bytes
        self._copied_per_input_byte = 1 + sum(map(analysis.traced_bytes, outputs)) / traced_bytes

        self._sets: dict[Addresses, _WeightSet] = {}
        self._sightings: dict[int, int] = {}
        self._likely: dict[int, _WeightSet] = {}  # by the first weight, which tells a model from its twin
        self._likely_keys: dict[Any, Any] = {}
        self._guesses: dict[int, tuple[Any, list[Any]]] = {}  # by thread: what was assumed, and the outputs
        self._calls_between_guesses = self._calls_before_guess = 0

    def guess(self, first_weight: Tensor, *inputs: Tensor) -> None:
        """Launch what the coming call is likely to need. The call throws it away unless it was right."""
        if self._guesses.pop(threading.get_ident(), None):
            self._back_off()
        if self._calls_before_guess or not (likely := self._likely.get(first_weight.data_ptr())):
            return
        graph = likely.pool.graphs.get(key := self._likely_keys.get(_signature(inputs), ()))
        if graph and not torch._C._cuda_isCurrentStreamCapturing() and likely.can_be_read():
            outputs = likely.pool.run(graph, inputs)
            self._guesses[threading.get_ident()] = (likely.addresses, key[1], *map(id, inputs)), outputs

    def _back_off(self) -> None:
        """A wrong guess wastes a whole call of GPU time, so each makes the next rarer."""
        self._calls_before_guess = self._calls_between_guesses = 4 * self._calls_between_guesses + 1

    def __call__(self, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        weights = self._weights.of(args)
        if not self._weights.are_as_traced(weights):
            return self._weights.unfused(*args)
        addresses, inputs = _addresses(weights), self._inputs(args)
        if guess := self._guesses.pop(threading.get_ident(), None):  # made by this very call's guards
            if guess[0] == (addresses, self._numbers(args), *map(id, inputs)):
                return self._finish(guess[1])
            self._back_off()

        key = _signature(inputs), self._numbers(args)
        may_replay = not torch._C._cuda_isCurrentStreamCapturing()
        if may_replay and (outputs := self._replay(addresses, key, inputs)):
            return self._finish(outputs)
        if not self._weights.are_aligned(weights):
            return self._weights.unfused(*args)
        if may_replay and self._is_due(hash((addresses, key))) and self._is_worthwhile(inputs):
            return self._finish(self._call_and_capture(compiled, args, weights, key))
        return self._finish(compiled(*args))

    def _replay(self, addresses: Addresses, key: Any, inputs: Sequence[Tensor]) -> list[Any] | None:
        if not ((known := self._sets.get(addresses)) and (graph := known.pool.graphs.get(key))):
            return None
        outputs = known.pool.run(graph, inputs)
        if addresses:
            self._likely[addresses[0]], self._likely_keys[key[0]] = known, key
            self._calls_before_guess = max(self._calls_before_guess - 1, 0)
        return outputs

    def _is_due(self, call: int) -> bool:
        """On the 2nd sighting, and since what prevents a capture may pass, on the 4th, 8th and so on."""
        if len(self._sightings) >= _CALLS_REMEMBERED:
            self._sightings.clear()
        self._sightings[call] = count = self._sightings.get(call, 0) + 1
        return count > 1 and count.bit_count() == 1

    def _is_worthwhile(self, inputs: Sequence[Tensor]) -> bool:
        input_bytes = max(sum(map(span_bytes, inputs)), 1)
        if input_bytes * self._copied_per_input_byte > _MOST_COPIED_BYTES:
            _log.info("launching directly: the batch is too large to gain from a CUDA graph")
            return False
        growth = capture.most_growth(input_bytes * self._peak_per_input_byte)
        if capture.bytes_held(self._device) + growth > self._memory_cap:
            _log.info("launching directly: a CUDA graph would exceed graph_memory_mb")
            return False
        return True

    def _drop_set(self, addresses: Addresses) -> None:
        self._sets.pop(addresses, None)
        for known in (self._likely, self._likely_keys, self._guesses):
            known.clear()

    def _set_of(self, weights: Sequence[Tensor]) -> _WeightSet:
        if known := self._sets.get(addresses := _addresses(weights)):
            return known

        def forget(_: Any) -> None:
            self._drop_set(addresses)
            self._sightings.clear()

        watchers = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]
        memories = [(weight, weight.untyped_storage()) for weight in weights if weight.is_cuda]
        witnesses = {
            capture.mappings_of(memory) if weight.is_floating_point() else id(memory): memory
            for weight, memory in memories
        }.values()
        witnessed = [memory.data_ptr() for memory in witnesses]
        pool = capture.Pool(self._device)
        new = _WeightSet(addresses, pool, watchers, list(map(weakref.ref, witnesses)), witnessed)
        return self._sets.setdefault(addresses, new)

    def _call_and_capture(
        self, compiled: Callable[..., Any], args: Sequence[Any], weights: Sequence[Tensor], key: Any
    ) -> Any:
        def call_with(stand_ins: list[Tensor]) -> Any:
            replaced = dict(zip(self.input_indices, stand_ins, strict=True))
            return compiled(*(replaced.get(index, arg) for index, arg in enumerate(args)))

        # The direct call also loads kernels and makes this thread's library handles, as a capture must not.
        addresses = _addresses(weights)
        lookahead = Lookahead(frozenset(addresses))
        with lookahead.active(capturing=False):
            outputs = compiled(*args)
        try:
            with lookahead.active(capturing=True):
                self._set_of(weights).pool.capture(key, call_with, self._inputs(args), self._uncopied)
        except RuntimeError as error:
            _log.warning("launching directly: a CUDA graph could not be captured: %s", str(error))
            ran_out_of_memory = isinstance(error, torch.OutOfMemoryError)
        else:
            return outputs
        if ran_out_of_memory:  # the pool has taken what was left, and it gives back all or nothing
            self._drop_set(addresses)
            gc.collect()  # the error's frames hold the pool, and may be part of a cycle
            torch.cuda.empty_cache()
        return outputs
