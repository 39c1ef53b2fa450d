"""Dynamo with a cache, a recompile limit and guesses about dynamic shapes for one caller alone.

Dynamo keeps all three by code object, and every transformers model runs through the same few decorators.
The settings here hold only while Dynamo compiles, so a call that finds its graph pays nothing for them.
"""

import contextlib
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo import config, pgo
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.eval_frame import OptimizeContext
from torch._dynamo.variables import builder

type Caller = Callable[[Any, Any, Any], Any]
"""A function of a model, its arguments and its keyword arguments, which calls the model."""


@dataclass(frozen=True)
class Policy:
    varying: Callable[[Tensor], Sequence[int]] = lambda _: ()
    """The dimensions of an input that are symbolic from the start."""
    generalises: bool = False
    """Whether any other size becomes symbolic once it has changed."""
    limit: int = sys.maxsize
    """How often one function is compiled. After that it runs uncompiled, and Dynamo says so."""
    guards_hooks: bool = False
    """Whether a module that gains a hook is traced anew."""
    prepare: Callable[..., None] = lambda *_: None
    """Called with the model, the arguments and the keyword arguments, before they are traced."""


def _call(model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # Past a graph break, a module's `__call__` would lead back to the code that `accelerate` has put there.
    return getattr(model, "_call_impl", model)(*args, **kwargs)


class _Callback:
    """Stands before Dynamo's own callback, which sees each frame that has no graph yet."""

    def __init__(self, convert: Any, entry: types.CodeType, policy: Policy) -> None:
        self._torchdynamo_orig_backend = convert  # the name by which Dynamo finds the backend
        self._entry, self._policy = entry, policy
        self._sizes_seen: defaultdict[Any, Any] = defaultdict(pgo.CodeState)
        self._compiles: Counter[types.CodeType] = Counter()

    def __call__(self, frame: Any, *rest: Any, **named: Any) -> Any:
        with compile_lock, self._settings(frame.f_code):
            if frame.f_code is self._entry:
                self._policy.prepare(*(frame.f_locals[name] for name in ("model", "args", "kwargs")))
            result = self._torchdynamo_orig_backend(frame, *rest, **named)
            self._compiles[frame.f_code] += result.guarded_code is not None
            return result

    @contextlib.contextmanager
    def _settings(self, code: types.CodeType) -> Iterator[None]:
        record = builder.record_automatic_dynamic

        def record_varying(tx: Any, name: str, tensor: Tensor) -> pgo.FrameStateSizeEntry:
            entry, varying = record(tx, name, tensor), self._policy.varying(tensor)
            sizes: Any = tuple(pgo.auto_dynamic if at in varying else x for at, x in enumerate(tensor.shape))
            entry |= pgo.FrameStateSizeEntry.make_size(sizes)
            return entry

        if not self._policy.generalises:
            self._sizes_seen.clear()
        limit = sys.maxsize if self._compiles[code] < self._policy.limit else 0
        with (
            config.patch(recompile_limit=limit, accumulated_recompile_limit=sys.maxsize),
            config.patch({"skip_nnmodule_hook_guards": False} if self._policy.guards_hooks else {}),
            mock.patch.object(pgo, "_CODE_STATE", self._sizes_seen),
            mock.patch.object(builder, "record_automatic_dynamic", record_varying),
        ):
            yield


def compiled_caller(backend: Callable[..., Any], policy: Policy) -> Caller:
    call = types.FunctionType(_call.__code__.replace(), globals())
    context = torch._dynamo.optimize(backend)
    if isinstance(context, OptimizeContext):  # it is not under TORCHDYNAMO_DISABLE
        context.callback = _Callback(context.callback, call.__code__, policy)
    compiled: Caller = context(call)
    return compiled
