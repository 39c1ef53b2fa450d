"""Serve a windowed tower at image sizes that Dynamo has not traced.

Dynamo takes seconds over each size of such a model, and minutes over a symbolic one. So it traces the tower
once more, on a stand-in image, and `any_size` generalises that graph. A call then passes the stand-in, so
that Dynamo still guards the model and builds its outputs, while the graph reads the real image.

The model's code may branch on a size, so each new size is first checked against the uncompiled model.
"""

import copy
import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from encfuse import analysis, any_size, passes, towers
from encfuse.ops import driver
from encfuse.passes.nodes import is_tensor, value
from encfuse.tracing import Caller, Policy, compiled_caller

_log = logging.getLogger("encfuse")

_SYMBOLIC_BATCH = 2  # the least that Dynamo does not fix
_MOST_ERROR = 3  # times the uncompiled model's; rounding stays below it, and a wrong window is far above


def _only_image(args: Any, kwargs: Any) -> Tensor | None:
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    return tensors[0] if len(tensors) == 1 and tensors[0].dim() == 4 else None


def _with_image(image: Tensor, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return (
        tuple(image if isinstance(x, Tensor) else x for x in args),
        {name: image if isinstance(x, Tensor) else x for name, x in kwargs.items()},
    )


class _Current(threading.local):
    image: Tensor | None = None
    graph: Any = None


class _General:
    """The tower at any size, unchecked."""

    def __init__(self, backend: Callable[..., Any], policy: Policy, window: int) -> None:
        self._backend, self._size = backend, any_size.telling_size(window)
        self._current = _Current()
        self._stand_in = functools.cache(torch.zeros)
        # Dynamo never lets go of a backend, so this one must not lead back to the stand-ins.
        self._call = compiled_caller(
            functools.partial(self._compile, backend, self._size, self._current), policy
        )

    @staticmethod
    def _compile(
        backend: Callable[..., Any], size: tuple[int, int], current: _Current, traced: GraphModule, _: Any
    ) -> Callable[..., Any]:
        graph = analysis.copy_graph(traced.graph)
        inputs = graph.find_nodes(op="placeholder")
        images = [at for at, x in enumerate(inputs) if is_tensor(x) and value(x).shape[2:] == size]
        if len(images) != 1:
            return traced.forward
        passes.rewrite(graph)
        any_size.generalise(graph, inputs[images[0]])
        has_kernels = driver.has_kernels(value(inputs[images[0]]).device)
        for node in graph.nodes:
            node.meta = {}  # Dynamo's notes would keep the model alive
        forward = GraphModule(traced, graph).forward
        symbolic = compiled_caller(backend, Policy(lambda x: (0, 2, 3) * (x is current.image)))

        def run(*passed: Any) -> Any:
            args = (*passed[: images[0]], current.image, *passed[images[0] + 1 :])
            current.graph = forward
            # The ops' references are as slow to trace symbolically as the model is.
            return symbolic(forward, args, {}) if has_kernels else forward(*args)

        return run

    def __call__(self, tower: nn.Module, image: Tensor, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Return the outputs, and the graph that made them."""
        shape = (_SYMBOLIC_BATCH, image.shape[1], *self._size)
        stand_in = self._stand_in(shape, dtype=image.dtype, device=image.device)
        self._current.image, self._current.graph = image, None
        try:
            return self._call(tower, *_with_image(stand_in, args, kwargs)), self._current.graph
        finally:
            self._current.image = None


def _agree(ours: Any, eager: Any, wide: Any) -> bool:
    if not isinstance(eager, Tensor):
        return bool(ours == eager)
    if len({(x.dtype, x.shape, x.squeeze().stride()) for x in (ours, eager)}) > 1:
        return False
    rounding = torch.finfo(eager.dtype).eps * wide.abs().max()
    return bool((ours - wide).abs().max() <= _MOST_ERROR * (eager - wide).abs().max().clamp(min=rounding))


class Resizing:
    """The first size, and any size that fails its check, get a graph of their own from `exact`."""

    def __init__(self, tower: nn.Module, exact: Caller, backend: Callable[..., Any], policy: Policy) -> None:
        self._exact = exact
        self._general = _General(backend, policy, towers.window_of(tower))
        self._exact_sizes: set[torch.Size] = set()
        self._checked: set[Any] = set()

    def __call__(self, tower: nn.Module, args: Any, kwargs: Any) -> Any:
        image = _only_image(args, kwargs)
        if image is None or (size := image.shape[2:]) in self._exact_sizes:
            return self._exact(tower, args, kwargs)
        # A backbone's sizes will vary, and the first call is the time to compile for that.
        if not tower.training and (self._exact_sizes or towers.is_backbone(tower)):
            outputs = self._try_general(tower, image, args, kwargs)
            if outputs is not None and self._exact_sizes:
                return outputs
        outputs = self._exact(tower, args, kwargs)
        self._exact_sizes.add(size)
        return outputs

    def _try_general(self, tower: nn.Module, image: Tensor, args: Any, kwargs: Any) -> Any:
        try:
            outputs, graph = self._general(tower, image, args, kwargs)
            if (case := (graph, image.shape[2:], image.dtype)) not in self._checked:
                self._check(tower, image, args, kwargs)
                self._checked.add(case)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # if the fault is the caller's, the exact graph raises it again
            _log.info("tracing the size %s on its own: %s", tuple(image.shape[2:]), error)
            return None
        return outputs

    def _check(self, tower: nn.Module, image: Tensor, args: Any, kwargs: Any) -> None:
        """On noise, which a wrong window cannot hide in. A copy of the tower is not accelerated."""
        noise = torch.empty_like(image[:_SYMBOLIC_BATCH])
        noise.normal_(generator=torch.Generator(image.device).manual_seed(0))
        ours, _ = self._general(tower, noise, args, kwargs)
        twin, inputs = copy.deepcopy(tower), _with_image(noise, args, kwargs)
        eager = twin(*inputs[0], **inputs[1])
        is_narrow = next(twin.parameters()).element_size() < 4 or torch.is_autocast_enabled(image.device.type)
        dtype = torch.float32 if is_narrow else torch.float64
        with torch.autocast(image.device.type, enabled=False):
            inputs = _with_image(noise.to(dtype), args, kwargs)
            wide = twin.to(dtype)(*inputs[0], **inputs[1])
        if not all(_agree(*leaves) for leaves in zip(*map(tree_leaves, (ours, eager, wide)), strict=True)):
            raise ValueError("the graph for other sizes does not hold for it")
