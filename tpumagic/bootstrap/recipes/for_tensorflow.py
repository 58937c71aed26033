"""TensorFlow: a distribution strategy."""

import json

from tpumagic.bootstrap.plan import Plan
from tpumagic.bootstrap.recipes.script import Script, configure_keras, define_batch_size


def write(script: Script, plan: Plan) -> None:
    start_runtime(script, plan)
    script.names.append("tf")
    define_batch_size(script, plan)
    configure_keras(script, plan, "tf.keras")


def start_runtime(script: Script, plan: Plan) -> None:
    script.change_environment('os.environ["KERAS_BACKEND"] = "tensorflow"')
    if plan.request.cache:
        # TensorFlow splits the variable at spaces, except inside double quotes.
        flag = " --tf_xla_persistent_cache_directory=" + json.dumps(plan.request.cache, ensure_ascii=False)
        script.change_environment(f'os.environ["TF_XLA_FLAGS"] = os.environ.get("TF_XLA_FLAGS", "") + {flag!r}')
    if plan.on_tpu and plan.host.chips:
        script.add("import libtpu  # first, so that TensorFlow finds it")
    script.add("import tensorflow as tf\n\n")
    if plan.request.require_tpu and not plan.on_tpu:
        script.add('assert tf.config.list_logical_devices("TPU"), "TensorFlow is not running on a TPU"')

    # A model belongs to the strategy that it was built under, so the strategy is made once.
    if plan.emulate:
        _emulated_strategy(script, plan.emulate)
    elif plan.on_tpu:
        _tpu_strategy(script, plan)
    else:
        script.add(
            """
            gpus = tf.config.list_logical_devices("GPU")
            strategy = tf.distribute.MirroredStrategy(gpus) if len(gpus) > 1 else tf.distribute.get_strategy()
            """,
            when="once",
        )
    script.add("REPLICAS = strategy.num_replicas_in_sync", defines="strategy REPLICAS")


def _emulated_strategy(script: Script, devices: int) -> None:
    script.add(
        f"""
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_visible_devices([], "GPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * {devices})
        """,
        when="before start",
    )
    script.add(
        """
        strategy = tf.distribute.MirroredStrategy(
            tf.config.list_logical_devices("CPU"),
            cross_device_ops=tf.distribute.ReductionToOneDevice(),  # the default fails with steps_per_execution
        )
        """,
        when="once",
    )


def _tpu_strategy(script: Script, plan: Plan) -> None:
    # A pod is found by its name, which the resolver reads from TPU_NAME.
    address = repr(plan.host.node_address) if plan.host.node_address else "" if plan.host.count > 1 else '"local"'
    # connect() initialises the TPU, and doing that twice loses the variables on it.
    call = "TPUClusterResolver" if plan.tpu_is_initialised else "TPUClusterResolver.connect"
    script.add(
        f"""
        resolver = tf.distribute.cluster_resolver.{call}({address})
        strategy = tf.distribute.TPUStrategy(resolver)
        """,
        when="once",
    )
