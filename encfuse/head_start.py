"""Give a replay its inputs before Dynamo has checked its guards.

For a small batch, Dynamo's walk over the model's modules and weights takes about as long as the GPU's work. A
guard that always passes, and that runs before the walk, lets the two overlap.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import Guard
from torch.fx import Graph


def install(graph: Graph, indices: Sequence[int], method: Callable[..., None]) -> None:
    """Call `method` with these inputs of the graph being compiled, on each call that may reach that graph.

    Nothing has been checked by then, so the inputs may be anything, and whatever `method` raises is ignored.
    """
    output = InstructionTranslator.current_tx().output
    if graph is not output.graph:  # a wrapper's copy, whose inputs have no known source
        return
    inputs = graph.find_nodes(op="placeholder")
    sources = "".join(f"{inputs[index].meta['grapharg'].source.name}, " for index in indices)
    # A source's name is the expression by which Dynamo's own guards fetch it.
    fetch = eval(f"lambda L: ({sources})", {"G": output.global_scope, **_get_closure_vars()})
    receiver = weakref.WeakMethod(method)

    def always_passes(frame_locals: dict[str, Any]) -> bool:
        with suppress(Exception):
            receiver()(*fetch(frame_locals))  # type: ignore[misc]
        return True

    def add_to_root(builder: GuardBuilder, guard: Guard) -> None:
        builder.guard_manager.root.add_lambda_guard(always_passes, ["encfuse head start"], guard.user_stack)

    install_guard(GlobalStateSource().make_guard(add_to_root))
