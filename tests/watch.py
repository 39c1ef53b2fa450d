"""See what `accelerate` compiles and runs."""

from collections import Counter

import pytest

import encfuse.backend
from encfuse import analysis, passes


class Watch:
    """`graphs` counts the compilations that hold our ops, and `ran` counts those ops as they run."""

    def __init__(self):
        self.graphs, self.ran = 0, Counter()

    def backend(self, module, _inputs, **_):
        passes.rewrite(module.graph)
        module.recompile()
        ops = Counter(call.name for call in analysis.op_calls(module.graph))
        self.graphs += bool(ops)
        return lambda *args: (self.ran.update(ops), module(*args))[1]


@pytest.fixture
def watch(monkeypatch):
    """The passes without Inductor, which is quick."""
    watch = Watch()
    monkeypatch.setattr(encfuse.backend, "compile_graph", watch.backend)
    return watch
