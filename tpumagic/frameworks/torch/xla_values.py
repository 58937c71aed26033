"""Reading lazy tensors without changing what torch_xla compiles or runs."""

import weakref
from collections import deque
from collections.abc import Callable
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple

import torch

from tpumagic.frameworks.common.losses import LOSS_NAME
from tpumagic.frameworks.common.probe import Sink
from tpumagic.frameworks.common.source import local_variables
from tpumagic.frameworks.torch import xla_hooks

MOST_WAITING = 256
SEARCHES_FOR_A_COPY = 4


class _Waiting(NamedTuple):
    tensor: Callable[[], Any]
    version: int
    point: Callable[[float], None]


class LazyValues:
    """One lane's tensors that are waiting for a sync."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._waiting: deque[_Waiting] = deque(maxlen=MOST_WAITING)
        self._searches_left = SEARCHES_FOR_A_COPY
        self._loss_hash: bytes | None = None
        self._copy_at: tuple[Any, str] | None = None  # the code and name of a variable that holds the loss, detached
        self.read_any = False

    def add_loss(self, loss: Any, point: Callable[[float], None]) -> None:
        # Held weakly: a tensor that is alive at the sync becomes one more output of the user's graph.
        self._waiting.append(_Waiting(weakref.ref(loss), loss._version, point))
        if self._searches_left and not self.read_any and not xla_hooks.is_computed(loss):
            self._loss_hash = xla_hooks.graph_hash(loss)

    def add(self, tensor: Any, point: Callable[[float], None]) -> None:
        self._waiting.append(_Waiting(lambda: tensor, tensor._version, point))

    def before_sync(self, frame: FrameType) -> None:
        """A trainer may have dropped the loss and kept `loss.detach()`."""
        if self._waiting and self._waiting[-1].tensor() is None and (copy := self._find_copy(frame)) is not None:
            self._waiting[-1] = _Waiting(weakref.ref(copy), copy._version, self._waiting[-1].point)

    def _find_copy(self, frame: FrameType | None) -> Any:
        searching = self._copy_at is None and self._searches_left > 0 and self._loss_hash is not None
        self._searches_left -= searching
        while frame and (searching or self._copy_at):
            if self._copy_at and frame.f_code is self._copy_at[0]:
                return local_variables(frame).get(self._copy_at[1])
            for name, value in local_variables(frame).items() if searching else ():
                if LOSS_NAME.search(name) and _is_lazy_scalar(value) and xla_hooks.graph_hash(value) == self._loss_hash:
                    self._copy_at = frame.f_code, name
                    return value
            frame = frame.f_back
        return None

    def read_computed(self) -> None:
        for _ in range(len(self._waiting)):
            waiting = self._waiting.popleft()
            tensor = waiting.tensor()
            if tensor is None or tensor._version != waiting.version:
                continue
            if xla_hooks.is_computed(tensor):
                self.read_any = True
                self._sink.watcher.put(perf_counter(), _read, tensor, waiting.version, waiting.point)
            else:
                self._waiting.append(waiting)


def _is_lazy_scalar(value: Any) -> bool:
    is_scalar = isinstance(value, torch.Tensor) and value.device.type == "xla" and value.numel() == 1
    return is_scalar and not xla_hooks.is_computed(value)


def _read(tensor: Any, version: int, point: Callable[[float], None]) -> None:
    if tensor._version == version:  # otherwise it holds a new graph, which reading would run
        point(tensor.item() if tensor.numel() == 1 else tensor.cpu().float().mean().item())
