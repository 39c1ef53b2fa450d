"""`accelerate` and `restore`: compile the encoder towers of a model or a pipeline where they stand."""

import copy
import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from encfuse import backend, hooks, towers
from encfuse.options import Options
from encfuse.passes.nodes import tensors_in
from encfuse.resizing import Resizing
from encfuse.tracing import Policy, compiled_caller

_MOST_COMPILES = 32  # only code that Dynamo cannot reuse, such as a hook that counts, gets this far
_MOST_IMAGE_SIZES = 256


def _batch_and_length(tensor: Tensor) -> Sequence[int]:
    """Dynamo fixes a size of 1 all the same. So there are two graphs: one for batch 1, one for the rest."""
    is_text = tensor.dim() == 2 and not tensor.is_floating_point()
    return (0, 1) if is_text else (0,)


def policy_for(tower: nn.Module) -> Policy:
    policy = Policy(_batch_and_length, prepare=hooks.install_for_outputs)
    if towers.window_of(tower):  # Dynamo takes minutes over windows of a symbolic image
        return dataclasses.replace(policy, limit=_MOST_IMAGE_SIZES)
    return dataclasses.replace(policy, generalises=True, limit=_MOST_COMPILES)


def _warn_of_gradients() -> None:
    warnings.warn(
        "encfuse leaves an encoder as it was while it needs gradients. For inference, call it under "
        "torch.no_grad().",
        stacklevel=1,
    )


class _Accelerated:
    """Takes the place that `nn.Module.compile` uses, which copies, pickles and state dicts leave out."""

    def __init__(self, module: nn.Module, options: dict[str, Any], warn: Callable[[], None]) -> None:
        self.options = copy.deepcopy(options)
        self.replaced = module._compiled_call_impl
        self._module = weakref.ref(module)  # a cycle would keep the weights until a garbage collection
        self._warn = warn
        self._policy = policy_for(module)
        self._next_hook = RemovableHandle.next_id
        self._start_afresh(module)

    def __reduce__(self) -> tuple[Any, ...]:
        """Where a module copies its own attributes, the copy must not run the original's weights."""
        return type(None), ()

    def _start_afresh(self, module: nn.Module) -> None:
        compile_graph = functools.partial(backend.compile_graph, options=self.options)
        self._compiled = compiled_caller(compile_graph, self._policy)
        # A hook would see the checks of each size, and a lower precision would fail them.
        if towers.window_of(module) and not hooks.any_since(module, 0) and not self.options.get("precision"):
            self._compiled = Resizing(module, self._compiled, compile_graph, self._policy)

    def _look_for_new_hooks(self, module: nn.Module) -> None:
        """Dynamo's guards on hooks cost a tenth of a small call, so only a tower that gains one has them."""
        first, self._next_hook = self._next_hook, RemovableHandle.next_id
        if not self._policy.guards_hooks and hooks.any_since(module, first):
            self._policy = dataclasses.replace(self._policy, guards_hooks=True)
            self._start_afresh(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        if is_dynamo_compiling():  # an outer compilation, past a graph break
            return module._call_impl(*args, **kwargs)
        if torch.is_grad_enabled() and _needs_gradients(module, (args, kwargs)):
            self._warn()
            return module._call_impl(*args, **kwargs)
        if self._next_hook != RemovableHandle.next_id:
            self._look_for_new_hooks(module)
        return self._compiled(module, args, kwargs)


def _needs_gradients(module: nn.Module, inputs: Any) -> bool:
    return any(x.requires_grad for x in tensors_in(inputs)) or any(
        x.requires_grad for x in module.parameters()
    )


def _restore(module: nn.Module) -> None:
    if isinstance(call := module._compiled_call_impl, _Accelerated):
        del module._compiled_call_impl
        if call.replaced:
            module._compiled_call_impl = call.replaced


def options_in(model: Any) -> dict[str, Any]:
    """Those of the model's first accelerated tower."""
    calls = (x._compiled_call_impl for x in (model.modules() if isinstance(model, nn.Module) else ()))
    return next((call.options for call in calls if isinstance(call, _Accelerated)), {})


def _outermost_modules(model: Any) -> list[nn.Module]:
    if not (modules := [module for _, module in towers.modules_in(model)]):
        raise TypeError(f"expected a model or a pipeline, and this {type(model).__name__} holds no module")
    return modules


def accelerate[T](model: T, /, **options: Any) -> T:
    """Compile every encoder tower in a model or a pipeline, in place, and return the model.

    Decoders and denoisers are left alone. A tower compiles on its first call. The options are the backend's.
    """
    Options.parse(options)
    _outermost_modules(model)
    if not (found := towers.find(model)):
        warnings.warn(f"encfuse found no encoder in this {type(model).__name__}, and left it.", stacklevel=2)
    warn_once = functools.cache(_warn_of_gradients)
    for module in (module for tower in found for module in tower):
        call = module._compiled_call_impl
        if not (isinstance(call, _Accelerated) and call.options == options):
            _restore(module)
            module._compiled_call_impl = _Accelerated(module, options, warn_once)
    return model


def restore[T](model: T, /) -> T:
    """Undo `accelerate`, in place, and return the model."""
    for outermost in _outermost_modules(model):
        for module in outermost.modules():
            _restore(module)
    return model
