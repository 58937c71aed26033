"""Measures PyTorch's optimizer steps and rates on any device, and the whole of a run on the host."""

import sys
from collections.abc import Callable
from traceback import walk_stack
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tpumagic.frameworks.common.probe import Lane, Probe, Sink
from tpumagic.frameworks.common.rates import Constant
from tpumagic.frameworks.common.shield import Shield
from tpumagic.frameworks.common.stacks import Landmark

LOSS_SOURCE = "the tensor given to backward()"
FRESH_WEIGHT_WRITES = 10  # initialising writes a weight a few times; training, at each step
LANDMARKS = (
    Landmark("input", "/torch/utils/data/"),
    Landmark("host", "/torch/serialization.py"),
    Landmark("compute", "/torch/nn/modules/module.py", ("_call_impl",)),
    Landmark("compute", "/torch/autograd/"),
    Landmark("compute", "/torch/optim/"),
    Landmark("sync", "/torch/_tensor.py", ("__format__", "__repr__", "__array__")),
    Landmark("framework", "/torch/"),
)


def scalar_loss(tensors: Any) -> Any:
    """The tensor that `backward` starts from, if it is a single number. Checkpointing also calls it on activations."""
    first = tensors[0] if isinstance(tensors, tuple | list) and tensors else tensors
    return first if isinstance(first, torch.Tensor) and first.numel() == 1 else None


def first_parameter(optimizer: Any) -> Any:
    return next(parameter for group in optimizer.param_groups for parameter in group["params"])


def after_optimizer_steps(shield: Shield, task: str, hook: Callable[[Any], None]) -> None:
    """PyTorch calls its hook for each class's `step`, so twice where a subclass calls `super().step()`."""

    def once(optimizer: Any, *_: Any) -> None:
        wrapper = sys._getframe(2)
        is_subclass = sum("step" in vars(cls) for cls in type(optimizer).__mro__) > 2
        if not (is_subclass and any(outer.f_code is wrapper.f_code for outer, _ in walk_stack(wrapper.f_back))):
            hook(optimizer)

    shield.on_undo(register_optimizer_step_post_hook(shield.guard(task, once)).remove)


class TorchProbe(Probe):
    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._last_optimizer: dict[Lane, tuple[int, int]] = {}  # the id of the lane's first one, and of its latest
        sink.stacks.add_landmarks(LANDMARKS)
        after_optimizer_steps(sink.shield, "count PyTorch's steps", self._on_step)
        sink.shield.observe(torch.autograd, "backward", "find the loss", before=self._on_backward)

    def _on_backward(self, tensors: Any, *_: Any, **__: Any) -> None:
        if (loss := scalar_loss(tensors)) is None:
            return
        self.sink.stop_if_overdue()
        lane = self.sink.lane()
        if (step := (lane.facts.steps or 0) + 1) <= 3:
            self.sink.stacks.mark_step(sys._getframe(), consumes_loss=True)
        if not (self.sink.loss_is_given or lane.trainer):
            self.plot(lane, loss, lambda value: lane.point("loss", step, value, LOSS_SOURCE))

    def _on_step(self, optimizer: Any) -> None:
        lane = self.sink.lane()
        first, latest = self._last_optimizer.get(lane, (id(optimizer), 0))
        self._last_optimizer[lane] = first, id(optimizer)
        if not latest:
            self._describe(lane, first_parameter(optimizer))
        lane.facts.steps = step = (lane.facts.steps or 0) + 1
        if id(optimizer) in (first, latest):  # of optimizers that take turns, one curve is enough
            self._follow_rate(lane, step, optimizer.param_groups)
        self.sink.stepped(lane, sys._getframe(), assigned=True)

    def _follow_rate(self, lane: Lane, step: int, groups: list[dict[str, Any]]) -> None:
        source = "the optimizer's lr" + (", the highest of its groups" if len(groups) > 1 else "")
        rates = [group["lr"] for group in groups if group.get("lr") is not None]
        if rates and not any(isinstance(rate, torch.Tensor) and not rate.is_cpu for rate in rates):
            lane.rates.applied.extend(step, step, Constant(float(max(rates))), source)
        else:
            self.sink.shield.note("The learning rate is unknown: the optimizer keeps none on the host.")

    def _describe(self, lane: Lane, parameter: Any) -> None:
        facts, device = lane.facts, parameter.device.type
        if device == "xla":
            return
        facts.framework, facts.precision = "torch", str(parameter.dtype).removeprefix("torch.")
        facts.device_kind = "CPU" if device == "cpu" else "TPU" if device == "tpu" else "GPU"
        facts.devices_used, facts.device_names = 1, [f"{facts.device_kind}:0"]
        if device == "cpu":
            facts.weights_are_new = parameter._version < FRESH_WEIGHT_WRITES
            facts.runs_on_host, facts.devices_available = True, 1
            facts.unused_xla_device = "torch_xla" if "torch_xla" in sys.modules else None
        else:
            self.sink.shield.note(f"Idle time is not measured for PyTorch on {device}.")

    def plot(self, lane: Lane, value: Any, point: Callable[[float], None]) -> bool:
        if not isinstance(value, torch.Tensor) or value.device.type == "xla":
            return False
        if value.is_cpu:
            point(value.item() if value.numel() == 1 else value.detach().float().mean().item())
        else:
            self.sink.watcher.read_later(lambda copy: point(float(copy.float().mean())), value.detach().clone())
        return True
