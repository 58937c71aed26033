"""JAX: one mesh over all devices."""

from tpumagic.bootstrap.plan import Plan
from tpumagic.bootstrap.recipes.script import Script, define_batch_size, seed_python_and_numpy


def write(script: Script, plan: Plan) -> None:
    start_runtime(script, plan)
    script.add(
        """
        mesh = jax.sharding.Mesh(jax.devices(), ("data",))
        data_sharding = jax.NamedSharding(mesh, jax.P("data"))  # for batches
        replicated = jax.NamedSharding(mesh, jax.P())  # for weights
        REPLICAS = mesh.size
        """,
        defines="jax mesh data_sharding replicated REPLICAS",
    )
    define_batch_size(script, plan)
    if plan.precision == "bf16":
        script.add("compute_dtype = jax.numpy.bfloat16  # keep weights in float32, and cast them inside the step")
    else:
        script.add("compute_dtype = jax.numpy.float32")
    script.names.append("compute_dtype")
    if (seed := plan.request.seed) is not None:
        seed_python_and_numpy(script, seed)
        script.add(f"key = jax.random.key({seed})", defines="key")


def start_runtime(script: Script, plan: Plan) -> None:
    script.add("import jax\n\n")
    if plan.emulate:
        script.add(
            f"""
            jax.config.update("jax_platforms", "cpu")
            jax.config.update("jax_num_cpu_devices", {plan.emulate})
            """,
            when="before start",
        )
    # On one host, Kaggle's and Colab's variables would send this call to a metadata server.
    if plan.on_tpu and plan.host.count > 1:
        script.add(f"""
            if not jax.distributed.is_initialized():
                jax.distributed.initialize()  # waits until all {plan.host.count} hosts run it
        """)
    if plan.request.require_tpu:
        script.add('assert jax.default_backend() == "tpu", "JAX is not running on a TPU"')
    if plan.request.cache:
        script.add(f"""
            from jax.experimental.compilation_cache import compilation_cache

            compilation_cache.reset_cache()  # JAX settles on a cache at its first compilation
            compilation_cache.set_cache_dir({plan.request.cache!r})
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

        """)
