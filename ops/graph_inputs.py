"""Aim a CUDA graph at each call's inputs, by changing the parameters of the nodes that read them.

Most inputs are copied by the graph's first node. One that only our own kernels read stays where it is.
"""

import contextlib
import contextvars
import ctypes
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from cuda.bindings import driver as cu
from torch import Tensor

from encfuse.ops import copies, driver


class _Reader:
    """The launch that was captured last. `select` picks the value of `field` from the inputs' addresses."""

    def __init__(
        self, params: ctypes.Structure, field: str, select: Callable[[list[int]], Any], stream: int
    ) -> None:
        self._params, self._field, self._select, self._aimed_at = params, field, select, None
        self._node = cu.CUgraphNode(int(cu.cuStreamGetCaptureInfo(stream)[4][0]))
        self._argument = ctypes.c_void_p(ctypes.addressof(params))
        self._launch = driver.call(cu.cuGraphKernelNodeGetParams, self._node)
        self._launch.kernelParams = ctypes.addressof(self._argument)

    def aim(self, executable: Any, addresses: list[int]) -> None:
        if (target := self._select(addresses)) != self._aimed_at:
            setattr(self._params, self._field, target)
            driver.call(cu.cuGraphExecKernelNodeSetParams, executable, self._node, self._launch)
            self._aimed_at = target


def selector(indices: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Like `operator.itemgetter`, and always returns a tuple."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return lambda items: tuple(items[index] for index in indices)


class GraphInputs:
    def __init__(self, stand_ins: Sequence[Tensor], uncopied: Collection[int], stream: int) -> None:
        """Adds the copies to the capture in progress."""
        self._stream, self._readers = stream, list[_Reader]()
        self._uncopied = {stand_ins[index].data_ptr(): index for index in uncopied}
        self._unread = set(uncopied)
        copied = [index for index in range(len(stand_ins)) if index not in uncopied]
        spans = [(stand_ins[index].data_ptr(), copies.span_bytes(stand_ins[index])) for index in copied]
        for launch, share in copies.launches(spans, stand_ins[0].get_device()) if spans else ():
            launch.start(stream)
            self._readers.append(_Reader(launch.params, "sources", selector(copied[share]), stream))

    @contextlib.contextmanager
    def finding_readers(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
        if self._unread:
            raise RuntimeError("an input reached our kernel only as a copy")

    def aim(self, executable: Any, inputs: Sequence[Tensor]) -> None:
        """Affects later launches only."""
        addresses = list(map(Tensor.data_ptr, inputs))
        for reader in self._readers:
            reader.aim(executable, addresses)


_current: contextvars.ContextVar[GraphInputs | None] = contextvars.ContextVar("graph_inputs", default=None)


def note_reader(params: ctypes.Structure, field: str) -> None:
    """Call just after launching a kernel that reads a whole tensor, at any alignment, through this field."""
    if (inputs := _current.get()) and (index := inputs._uncopied.get(getattr(params, field))) is not None:
        inputs._readers.append(_Reader(params, field, operator.itemgetter(index), inputs._stream))
        inputs._unread.discard(index)
