"""PyTorch: one process over all chips (SPMD), a process per chip, or no torch_xla at all."""

import os

from tpumagic.bootstrap.plan import Plan
from tpumagic.bootstrap.recipes.script import Script, define_batch_size, seed_python_and_numpy


def write(script: Script, plan: Plan) -> None:
    if plan.emulate:
        script.change_environment('os.environ["PJRT_DEVICE"] = "CPU"')
        script.change_environment(f'os.environ["CPU_NUM_DEVICES"] = "{plan.emulate}"')
    elif plan.on_tpu:
        script.change_environment('os.environ["PJRT_DEVICE"] = "TPU"')

    if plan.request.spawn:
        _process_per_chip(script, plan)
    elif plan.has_torch_xla or plan.emulate:
        _spmd(script, plan)
    else:
        _without_xla(script, plan)


def _spmd(script: Script, plan: Plan) -> None:
    script.add(
        """
        import torch
        import torch_xla
        import torch_xla.distributed.spmd as xs
        import torch_xla.runtime as xr
        from torch_xla.distributed.parallel_loader import MpDeviceLoader

        """,
        defines="torch torch_xla",
    )
    _require_tpu(script, plan)
    if plan.request.cache:
        script.add(f"xr.initialize_cache({plan.request.cache!r})", when="once")
    script.add(
        """
        if not xr.is_spmd():
            xr.use_spmd()
        REPLICAS = xr.global_runtime_device_count()
        device = torch_xla.device()
        """,
        defines="REPLICAS device",
    )
    script.add('mesh = xs.Mesh(list(range(REPLICAS)), (REPLICAS,), ("data",))', defines="mesh", when="once")
    define_batch_size(script, plan)
    script.add(
        """

        class SplitFirstAxis:  # a ShardingSpec fits tensors of one rank, and a batch mixes ranks
            minibatch = False

            def xla_spec(self, tensor):
                return xs.ShardingSpec(mesh, ("data",) + (None,) * (tensor.dim() - 1)).xla_spec(tensor)

        def device_loader(loader):  # prefetches, shards, and ends each step with torch_xla.sync()
            return MpDeviceLoader(loader, device, input_sharding=SplitFirstAxis())
        """,
        defines="device_loader",
    )
    _autocast(script, plan, '"xla"')
    if (seed := _seed_host(script, plan)) is not None:
        script.add(f"torch_xla.manual_seed({seed})")


def _process_per_chip(script: Script, plan: Plan) -> None:
    # torch_xla gives each worker its own value of the first two, but only if they are unset.
    for name in ("TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID", "XLA_USE_SPMD"):
        if name in os.environ or (plan.on_tpu and name != "XLA_USE_SPMD"):
            script.change_environment(f'os.environ.pop("{name}", None)')
    script.change_environment("# Use the device only in the function that you launch, never in this process.")
    script.add(
        """
        import torch
        import torch_xla
        from torch_xla.distributed.parallel_loader import MpDeviceLoader

        """,
        defines="torch torch_xla",
    )
    _require_tpu(script, plan)
    script.add(f"REPLICAS = {_worker_count(plan)}", defines="REPLICAS")
    define_batch_size(script, plan)

    script.add("\n\ndef run_worker(index, fn, *args):")
    if plan.request.cache:  # processes must not share a directory
        directory = f"os.path.join({plan.request.cache!r}, str(torch_xla.runtime.process_index()))"
        script.extend(f'    os.environ["XLA_PERSISTENT_CACHE_PATH"] = {directory}')
    if plan.request.seed is not None:  # Python reseeds `random` in a forked process
        script.extend(f"    random.seed({plan.request.seed})\n    torch_xla.manual_seed({plan.request.seed})")
    script.extend("    fn(index, *args)")
    script.add(
        """

        def launch(fn, *args):  # only a forked worker can see a function from a notebook
            torch_xla.launch(run_worker, args=(fn, *args), start_method="fork")

        def device_loader(loader):  # prefetches, and ends each step with torch_xla.sync()
            return MpDeviceLoader(loader, torch_xla.device())
        """,
        defines="launch device_loader",
    )
    _autocast(script, plan, '"xla"')
    _seed_host(script, plan)


def _worker_count(plan: Plan) -> str:
    if plan.on_tpu and plan.host.chips:
        return str(plan.host.chips.devices * plan.host.count)
    return str(plan.emulate or 'int(os.environ.get("CPU_NUM_DEVICES", 1))')


def _without_xla(script: Script, plan: Plan) -> None:
    if plan.request.require_tpu:
        script.add("import torch_xla  # PyTorch cannot reach a TPU without it")
    script.add(
        """
        import torch

        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        REPLICAS = 1
        """,
        defines="torch device REPLICAS",
    )
    define_batch_size(script, plan)
    script.add(
        """

        class device_loader:
            def __init__(self, loader):
                self.loader = loader

            def __len__(self):
                return len(self.loader)

            def __iter__(self):
                for batch in self.loader:
                    yield torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)
        """,
        defines="device_loader",
    )
    _autocast(script, plan, "device.type")
    _seed_host(script, plan)


def _require_tpu(script: Script, plan: Plan) -> None:
    if plan.request.require_tpu:
        script.add('assert torch_xla.runtime.device_type() == "TPU", "torch_xla is not running on a TPU"')


def _autocast(script: Script, plan: Plan, device_type: str) -> None:
    script.add(
        f"""

        def autocast():  # put the forward pass and the loss in `with autocast():`
            return torch.autocast({device_type}, dtype=torch.bfloat16, enabled={plan.precision == "bf16"})
        """,
        defines="autocast",
    )


def _seed_host(script: Script, plan: Plan) -> int | None:
    if (seed := plan.request.seed) is not None:
        seed_python_and_numpy(script, seed)
        script.add(f"torch.manual_seed({seed})")
    return seed
