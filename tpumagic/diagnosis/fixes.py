"""What to do about each finding, in each framework. A more specific key wins; "" covers the rest."""

from tpumagic.events import Facts

_TF_DATA = (
    "dataset = dataset.map(prepare, num_parallel_calls=tf.data.AUTOTUNE).cache().prefetch(tf.data.AUTOTUNE)\n"
    "If it prefetches already, the source itself is slower than a step: read in parallel, or prepare the data once."
)
_EVERY_N = "Read values only now and then (if step % 50 == 0), or keep them on the device and read them after the loop."

_FIXES: dict[str, dict[str, str]] = {
    "not-on-accelerator": {
        "torch": (
            "Restart the kernel and run %tpu_setup torch.\n"
            "Then use its device, in model.to(device) and for each batch, and call torch_xla.sync() after each step."
        ),
        "torch_xla": "Restart the kernel, and run %tpu_setup torch --require-tpu first.",
        "jax": "Restart the kernel, and run %tpu_setup jax --require-tpu first.",
        "keras": "Restart the kernel, and run %tpu_setup keras --require-tpu before Keras is imported.",
        "tensorflow": (
            "Restart the kernel, run %tpu_setup tensorflow --require-tpu, and build the model inside strategy.scope()."
        ),
        "": (
            "A TPU runs only JAX, Keras, TensorFlow and torch_xla programs. Switch the accelerator off to save "
            "your quota."
        ),
    },
    "single-replica": {
        "keras-jax": "Run %tpu_setup keras before building the model.",
        "keras": "with strategy.scope():\n    model = build_model()\n    model.compile(...)",
        "tensorflow": (
            "Build the model and optimizer inside strategy.scope(), and call the step through strategy.run()."
        ),
        "jax": (
            "%tpu_setup jax\nparams = jax.device_put(params, replicated)\nbatch = jax.device_put(batch, data_sharding)"
        ),
        "": "%tpu_setup torch\nfor batch in device_loader(loader): ...",
    },
    "batch-indivisible": {"": "Use a multiple of REPLICAS, as %tpu_setup --batch N does for BATCH_SIZE."},
    "input-bound": {
        "keras": _TF_DATA + " For a PyDataset, set workers=4.",
        "tensorflow": _TF_DATA,
        "jax": "Prepare the batches once, before the loop, or load them in parallel ahead of the step "
        "(Grain, tf.data, or a DataLoader with num_workers).",
        "torch": "loader = DataLoader(dataset, batch_size, num_workers=4, persistent_workers=True)\n"
        "Or prepare the data once, before the loop.",
        "": "loader = device_loader(DataLoader(dataset, batch_size, num_workers=4, persistent_workers=True))\n"
        "Or prepare the data once, before the loop.",
    },
    "restarts": {
        "keras": "Use longer epochs, or one iterator for them all: fit(dataset.repeat(), steps_per_epoch=...).",
        "tensorflow": "Make one iterator for all epochs, before the loop: iterator = iter(dataset.repeat()).",
        "": "Keep the loader going from one epoch to the next, as DataLoader(..., persistent_workers=True) does.",
    },
    "dispatch-bound": {
        "keras": "model.compile(..., steps_per_execution={steps})",
        "tensorflow": "run = tpumagic.repeat_on_device(step, steps={steps}, strategy=strategy)\nlosses = run(iterator)",
        "jax": "run = tpumagic.repeat_on_device(step, steps={steps})\nstate, losses = run(state, iterator)",
        "": "Use a larger batch, so that the device has more to do while Python traces the next step.",
    },
    "host-bound": {
        "keras": "Do this work once an epoch (on_epoch_end) or every 50th batch, or make it a metric of the model.",
        "": "Do this work less often (if step % 50 == 0), after the loop, or inside the compiled step.",
    },
    "host-sync": {
        "torch_xla": _EVERY_N + "\nxm.add_step_closure(print, args=(loss,), run_async=True) reads without waiting.",
        "": _EVERY_N,
    },
    "recompilation": {
        "tensorflow": (
            "Pad batches to one shape, pass numbers as tensors (tf.constant(x)), and define the tf.function once."
        ),
        "jax": "Pad batches to one shape, keep changing numbers out of static_argnums, and call jax.jit once.",
        "keras": "Pad every batch to one shape, or to a few fixed lengths.",
        "": "Pad every batch to one shape (padding='max_length', drop_last=True), and avoid ops whose result's "
        "shape depends on the data.",
    },
    "cpu-fallback": {
        "torch_xla": (
            "Use ops that XLA has, such as sort() for median() and where() for masks, or move it to the loader."
        ),
        "": "Rewrite the Python callback with the framework's own ops, or move it to the input pipeline.",
    },
    "lr-frozen": {
        "jax": "Make the rate a function of the step count, optax.adam(lambda count: ...), or pass it as an argument.",
        "": (
            "Pass a keras.optimizers.schedules.LearningRateSchedule, or set optimizer.learning_rate = value "
            "outside the "
            "compiled step. Then check any factor that you added to make up for the frozen rate."
        ),
    },
    "lr-zero": {
        "torch": "Call scheduler.step() after each optimizer.step(), and give the schedule the run's full length.",
        "torch_xla": "Call scheduler.step() after each optimizer.step(), and give the schedule the run's full length.",
        "": "Give the schedule the run's full length in steps, not epochs, and use a new optimizer for a new run.",
    },
}


def fix(code: str, facts: Facts) -> str:
    framework = facts.framework or ""
    return next(_FIXES[code][key] for key in (framework, framework.partition("-")[0], "") if key in _FIXES[code])
