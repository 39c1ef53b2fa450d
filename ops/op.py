"""What an op consists of, and its registration with `torch.library`."""

import abc
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from encfuse.ops import driver, lookahead, recording
from encfuse.ops.kernel import Kernel

_LIBRARY = torch.library.Library("encfuse", "DEF")

OPS: dict[Any, type["Op[Any]"]] = {}
"""Every op's class, by its `torch.ops` overload."""


class Op[R](abc.ABC):
    """One call of an op. A subclass is a dataclass whose fields are the op's arguments."""

    name: ClassVar[str]
    overload: ClassVar[Any]
    defaults: ClassVar[tuple[Any, ...]]

    @abc.abstractmethod
    def check(self) -> None:
        """Raise if the arguments make no sense on any device."""

    @abc.abstractmethod
    def check_kernel(self) -> None:
        """Raise `checks.Unsupported` if the arguments are past a limit of the kernels."""

    @abc.abstractmethod
    def allocate(self) -> R:
        """Return the outputs, uninitialised."""

    @abc.abstractmethod
    def reference(self) -> R:
        """Compute the outputs in plain PyTorch, laid out as `allocate` lays them out."""

    @abc.abstractmethod
    def kernels(self) -> set[Kernel]:
        """All that `launch` may need. Sizes can be symbolic, and then stand for any value."""

    @abc.abstractmethod
    def launch(self, outputs: R) -> None:
        """Fill outputs that are not empty."""

    def flops(self) -> int:
        """Of matrix products, convolutions and attention only."""
        return 0

    def tensors(self) -> Iterator[Tensor]:
        for argument in vars(self).values():
            if isinstance(argument, Tensor):
                yield argument
            elif isinstance(argument, list | tuple):
                yield from (item for item in argument if isinstance(item, Tensor))

    @classmethod
    def run_reference(cls, *args: Any, **kwargs: Any) -> R:
        call = cls(*args, **kwargs)
        device_type = next(call.tensors()).device.type
        if not (
            torch.amp.autocast_mode.is_autocast_available(device_type)
            and torch.is_autocast_enabled(device_type)
        ):
            return call.reference()
        with torch.autocast(device_type, enabled=False):
            return call.reference()


def _on_any_device[R](op: type[Op[R]], *arguments: Any) -> R:
    op(*arguments).check()
    return op.run_reference(*arguments)


def _launch[R](op: type[Op[R]], arguments: Sequence[Any]) -> R:
    call = op(*arguments)
    call.check()
    if not driver.has_kernels(next(call.tensors()).device):
        return op.run_reference(*arguments)
    call.check_kernel()
    outputs = call.allocate()
    if any(map(Tensor.numel, [outputs] if isinstance(outputs, Tensor) else cast(list[Tensor], outputs))):
        with driver.OnDevice(next(call.tensors()).get_device()):
            call.launch(outputs)
    return outputs


def _on_cuda[R](op: type[Op[R]], *arguments: Any) -> R:
    if lookahead.is_active():
        return _launch(op, arguments)
    result: R = recording.call(_launch, op, arguments + op.defaults[len(arguments) :])
    return result


def _fake[R](op: type[Op[R]], *arguments: Any) -> R:
    call = op(*arguments)
    call.check()
    return call.allocate()


@functools.cache
def _leads_to_cuda(keys: int) -> bool:
    remaining = torch.DispatchKeySet.from_raw_repr(keys) & torch._C._after_autograd_keyset
    return bool(remaining.highestPriorityTypeId() == torch.DispatchKey.CUDA)


def _with_autograd(op: type[Op[Any]], keys: torch.DispatchKeySet, *arguments: Any) -> Any:
    """The kernels have no backward, so a call that needs one runs the reference."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in op(*arguments).tensors()):
        return _on_any_device(op, *arguments)
    if _leads_to_cuda(keys.raw_repr()):  # a second trip through the dispatcher would add a quarter
        return _on_cuda(op, *arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return op.overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def _ahead_of(dispatcher: Callable[..., Any], op: type[Op[Any]]) -> Callable[..., Any]:
    """The dispatcher takes longer over a long schema than a recording takes to launch."""
    names, defaults = tuple(inspect.signature(op).parameters), op.defaults

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return dispatcher(*args, **kwargs)
        rest = defaults[len(args) :]
        if kwargs:
            unused = dict(kwargs)
            rest = tuple(map(unused.pop, names[len(args) :], rest))
        if (kwargs and unused) or (repeated := recording.repeat(op, args + rest)) is None:
            return dispatcher(*args, **kwargs)
        return repeated

    return call


def register[**P, R](constructor: Callable[P, Op[R]]) -> Callable[P, R]:
    """Define `torch.ops.encfuse.<name>` from an `Op` class, and return a typed function that calls it."""
    op = cast(type[Op[R]], constructor)
    op.name = re.sub(r"(?<!^)(?=[A-Z])", "_", op.__name__).lower()
    op.defaults = tuple(parameter.default for parameter in inspect.signature(op).parameters.values())

    wrapper = _ahead_of(lambda *args, **kwargs: op.overload(*args, **kwargs), op)
    returns = inspect.signature(op.reference).return_annotation
    vars(wrapper)["__signature__"] = inspect.signature(op).replace(return_annotation=returns)
    wrapper.__name__ = wrapper.__qualname__ = op.name
    wrapper.__doc__ = op.__doc__

    schema = torch.library.infer_schema(wrapper, mutates_args=(), op_name=op.name)
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    packet = getattr(torch.ops.encfuse, op.name)
    op.overload = packet.default
    for entry in (packet, op.overload):
        entry._op = functools.wraps(entry._op)(_ahead_of(entry._op, op))
    _LIBRARY.impl(op.name, functools.partial(_on_any_device, op), "CompositeExplicitAutograd")
    _LIBRARY.impl(op.name, functools.partial(_on_cuda, op), "CUDA")
    _LIBRARY.impl(op.name, functools.partial(_with_autograd, op), "Autograd", with_keyset=True)
    torch.library.register_fake(op.overload, functools.partial(_fake, op), lib=_LIBRARY)
    OPS[op.overload] = op
    return wrapper
