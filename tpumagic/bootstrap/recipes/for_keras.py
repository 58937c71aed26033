"""Keras: a backend that reaches the devices, and a `strategy` that notebooks written for TensorFlow can use."""

from tpumagic.bootstrap.plan import Plan
from tpumagic.bootstrap.recipes import for_jax, for_tensorflow
from tpumagic.bootstrap.recipes.script import Script, configure_keras, define_batch_size


def write(script: Script, plan: Plan) -> None:
    if plan.runtime == "tensorflow":
        for_tensorflow.start_runtime(script, plan)
        script.add("\n\nimport keras\n\n", defines="keras")
    else:
        script.change_environment('os.environ["KERAS_BACKEND"] = "jax"')
        for_jax.start_runtime(script, plan)
        script.add("import keras\n\n", defines="keras")
        _distribute(script, plan)
    define_batch_size(script, plan)
    configure_keras(script, plan, "keras")


def _distribute(script: Script, plan: Plan) -> None:
    if plan.on_tpu and plan.host.count > 1:  # each host has its own part of a batch, so none can be replicated
        script.add("strategy = keras.distribution.DataParallel()", when="once")
    else:
        script.add(
            """
            class Strategy(keras.distribution.DataParallel):
                def get_data_layout(self, shape):
                    if shape and shape[0] and shape[0] % REPLICAS:  # as a last batch may be; JAX would raise
                        import warnings

                        warnings.warn(f"A batch of {shape[0]} does not divide by {REPLICAS}, so it is not split.")
                        return keras.distribution.TensorLayout([None] * len(shape), self.device_mesh)
                    return super().get_data_layout(shape)

            strategy = Strategy()
            """,
            when="once",
        )
    script.add(
        """
        keras.distribution.set_distribution(strategy)
        REPLICAS = strategy.num_replicas_in_sync = jax.device_count()
        """,
        defines="strategy REPLICAS",
    )
