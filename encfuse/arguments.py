"""Take the weights off the path to a replay's launch.

Dynamo fetches every weight from its module and passes it to the compiled graph, on every call. For a small
batch that is a tenth of the time, all of it before the GPU can start. So the graph's signature is cut down to
the modules themselves, and the weights are fetched from those while the GPU works.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch._dynamo import source as sources
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.builder import GraphArg
from torch._guards import Source
from torch.fx import Graph

Getter = Callable[[Any], Any]


def _last_step(source: Source) -> tuple[Source, Getter] | None:
    """A source as a plain attribute or item of another."""
    while isinstance(source, sources.NNModuleSource):  # says only what kind of object its base is
        source = source.base
    if type(source) in (sources.AttrSource, sources.UnspecializedParamBufferSource):
        assert isinstance(source, sources.AttrSource)
        return source.base, operator.attrgetter(source.member)
    if type(source) is sources.DictGetItemSource and isinstance(source.index, str | int):
        return source.base, operator.itemgetter(source.index)
    return None


class Arguments:
    """Maps between all of a graph's inputs and the fewer that Dynamo is left to pass."""

    def __init__(self, graph: Graph, deferrable: Collection[int]) -> None:
        inputs = graph.find_nodes(op="placeholder")
        # Anyone else who calls the backend, such as a wrapper with a copy of the graph, passes every input.
        is_dynamos = graph is InstructionTranslator.current_tx().output.graph
        deferred = {index: inputs[index].meta["grapharg"].source for index in deferrable if is_dynamos}
        self._passed = [index for index in range(len(inputs)) if index not in deferred]

        self._steps: list[tuple[int, Getter]] = []
        self._is_cut = bool(deferred)

        def root_of(source: Source) -> Source:
            return root_of(step[0]) if (step := _last_step(source)) else source

        self._roots = list(dict.fromkeys(map(root_of, deferred.values())))
        slots = {root: len(self._passed) + offset for offset, root in enumerate(self._roots)}

        def slot_of(source: Source) -> int:
            if source not in slots:
                step = _last_step(source)
                assert step
                self._steps.append((slot_of(step[0]), step[1]))
                slots[source] = len(self._passed) + len(slots)
            return slots[source]

        self._slots = [
            slot_of(deferred[index]) if index in deferred else self._passed.index(index)
            for index in range(len(inputs))
        ]

    def positions(self, indices: Sequence[int]) -> list[int]:
        """Where inputs that are not deferred stand among the passed arguments."""
        return [self._passed.index(index) for index in indices]

    def complete(self, passed: Sequence[Any]) -> list[Any]:
        values = list(passed)
        for parent, get in self._steps:
            values.append(get(values[parent]))
        return [values[slot] for slot in self._slots]

    def cut_signature(self, graph: Graph) -> None:
        """Dynamo writes the call from the graph's inputs, after the backend returns. Empties the graph."""
        if not self._is_cut:
            return
        inputs = graph.find_nodes(op="placeholder")
        passed = {inputs[index] for index in self._passed}
        for node in reversed(graph.nodes):
            if node not in passed:
                graph.erase_node(node)
        for number, root in enumerate(self._roots):
            node = graph.placeholder(f"encfuse_root_{number}")
            node.meta["grapharg"] = GraphArg(root, None, False, None, is_tensor=False)
        graph.output(())
