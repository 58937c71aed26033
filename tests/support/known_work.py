"""Training steps whose true busy time is known, for the accuracy tests and benchmarks."""

import contextlib
import ctypes
import os
import random
import shutil
import subprocess
import tempfile
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np


class Log:
    """When the stand-in device ran. The fields have a `.value`, as C globals do."""

    def __init__(self, library=None):
        for name in ("busy_seconds", "first_start", "last_end", "jitter"):  # a call's time varies by that share
            setattr(self, name, ctypes.c_double.in_dll(library, name) if library else SimpleNamespace(value=0.0))

    def true_idle(self):
        """From the first kernel to the last, since this was last called."""
        busy, self.busy_seconds.value = self.busy_seconds.value, 0.0
        return 1 - busy / (self.last_end.value - self.first_start.value)


def jax_kernel():
    """`hold(x, seconds)` for use under jit, and its log."""
    import jax

    source, folder = Path(__file__).with_suffix(".cc"), Path(__file__).parents[2] / "build"
    built = folder / f"known_work-{jax.__version__}-{zlib.crc32(source.read_bytes()):x}.so"
    with tempfile.TemporaryDirectory() as scratch:
        own = Path(scratch, "known_work.so")  # each copy has a log of its own
        if not built.exists():
            include, draft = f"-I{jax.ffi.include_dir()}", built.with_suffix(f".{os.getpid()}")
            folder.mkdir(exist_ok=True)
            subprocess.run(["g++", "-std=c++17", "-shared", "-fPIC", "-w", include, source, "-o", draft], check=True)
            draft.replace(built)
        library = ctypes.CDLL(shutil.copy(built, str(own)))
    name = f"known_work_{id(library)}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library.hold), platform="cpu")

    def hold(x, seconds):
        call = jax.ffi.ffi_call(name, jax.ShapeDtypeStruct(x.shape, x.dtype))
        return call(jax.lax.stop_gradient(x), seconds=np.float64(seconds))

    return hold, Log(library)


def tensorflow_kernel():
    import tensorflow as tf

    log, uniform = Log(), random.Random(0).uniform

    def sleep(x, seconds):
        start = time.monotonic()
        time.sleep(seconds := seconds * (1 + log.jitter.value * uniform(-1, 1)))
        if not log.busy_seconds.value:
            log.first_start.value = start
        log.last_end.value = start + seconds  # the clock would also count its wait for the GIL
        log.busy_seconds.value += seconds
        return x

    def hold(x, seconds):
        return tf.ensure_shape(tf.numpy_function(lambda x: sleep(x, seconds), [tf.stop_gradient(x)], x.dtype), x.shape)

    return hold, log


def hold_the_gil(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def batches(count, delay_seconds, delay=time.sleep):
    """A loader that takes that long for each batch."""
    batch = np.ones((64, 64), "float32")
    for _ in range(count):
        if delay_seconds:
            delay(delay_seconds)
        yield batch


def jax_loop(step_seconds):
    """`train(batches, wait)` and the log. With `wait`, each step's loss is read before the next batch."""
    import jax
    import optax

    hold, log = jax_kernel()
    optimizer = optax.sgd(1e-3)

    @jax.jit
    def step(weights, state, x):
        x = hold(x + weights[0, 0], step_seconds)
        loss, gradient = jax.value_and_grad(lambda w: ((x @ w) ** 2).mean())(weights)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(weights, updates), state, loss

    def train(batches, wait):
        weights, state = start, optimizer.init(start)
        for x in batches:
            weights, state, loss = step(weights, state, x)
            if wait:
                float(loss)
        return loss.block_until_ready()

    start = jax.device_put(np.eye(64, dtype="float32"))
    return train, log


def nnx_loop(step_seconds):
    """As Flax's tutorial writes it: the step returns nothing, and its loss goes into a metric."""
    import optax
    from flax import nnx

    hold, log = jax_kernel()
    model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(1e-3), wrt=nnx.Param)
    metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))

    @nnx.jit
    def step(model, optimizer, metrics, x):
        x = hold(x + model.bias[0], step_seconds)
        loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        metrics.update(loss=loss)
        optimizer.update(model, gradients)

    def train(batches, wait):
        for x in batches:
            step(model, optimizer, metrics, x)
            if wait:
                float(metrics.compute()["loss"])
        model.bias[...].block_until_ready()

    return train, log


def tensorflow_loop(step_seconds):
    import keras
    import tensorflow as tf

    hold, log = tensorflow_kernel()
    layer, optimizer = keras.layers.Dense(64), keras.optimizers.SGD(1e-3)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(layer(hold(x, step_seconds)) ** 2)
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
        return loss

    def train(batches, wait):
        for x in batches:
            loss = step(x)
            if wait:
                float(loss)

    return train, log


def tensorflow_range_loop(step_seconds):
    """Ten steps in a call, which takes its batches from tf.data."""
    import keras
    import tensorflow as tf

    hold, log = tensorflow_kernel()
    layer, optimizer = keras.layers.Dense(64), keras.optimizers.SGD(1e-3)
    layer.build((None, 64))
    optimizer.build(layer.trainable_weights)

    @tf.function
    def ten_steps(iterator):
        for _ in tf.range(10):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(layer(hold(next(iterator) + layer.bias[0], step_seconds)) ** 2)
            optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)

    def train(batches, wait):
        def load(_):
            return tf.ensure_shape(tf.numpy_function(lambda: next(batches), [], tf.float32), (64, 64))

        iterator = iter(tf.data.Dataset.range(10**6).map(load))
        with contextlib.suppress(tf.errors.OpError):  # the batches have run out
            while True:
                ten_steps(iterator)

    return train, log


def keras_loop(step_seconds):
    import keras

    on_jax = keras.backend.backend() == "jax"
    hold, log = jax_kernel() if on_jax else tensorflow_kernel()

    class Held(keras.layers.Layer):
        def call(self, x):
            return x + hold(x, step_seconds) * 1e-3

        def compute_output_shape(self, shape):
            return shape

    class Reader(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.loss = logs["loss"]

    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64), Held()])
    model.compile("sgd", "mse", jit_compile=on_jax)

    def train(batches, wait):
        model.fit(((x, x) for x in batches), verbose=0, shuffle=False, callbacks=[Reader()] if wait else [])

    return train, log


def torch_xla_loop(step_seconds):
    """Real arithmetic, sized to take about that long. It has no log; torch_xla's own trace is the truth."""
    import torch
    import torch_xla

    device = torch_xla.device()
    layer = torch.nn.Linear(64, 64).to(device)
    mixer = (torch.randn(512, 512) / 23).to(device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-3)

    def train(batches, wait):
        for x in batches:
            x = torch.from_numpy(x).to(device)
            spread = x.repeat(copies, 8)
            for _ in range(4 if step_seconds else 0):
                spread = spread @ mixer
            optimizer.zero_grad()
            loss = (layer(x + spread.mean()) ** 2).mean()
            loss.backward()
            optimizer.step()
            torch_xla.sync()
            if wait:
                loss.item()
        torch_xla.sync(wait=True)

    copies = 16
    for _ in range(2):
        train(batches(3, 0), False)
        start = time.perf_counter()
        train(batches(20, 0), False)
        copies = max(1, round(copies * step_seconds / ((time.perf_counter() - start) / 20)))
    return train, None


def _as_dataset(batches):
    import torch

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"x": torch.from_numpy(x)} for x in batches)

    return Batches()


def transformers_loop(_):
    """On the host, where no loader thread hides a step's cost. With `wait`, it logs each step."""
    os.environ["USE_TORCH_XLA"] = "0"
    import torch
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    class OnePass(Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, None)

    class StopAfter(TrainerCallback):
        """Trainer would go on asking an exhausted loader for batches until it reached `max_steps`."""

        has_run_out = False

        def watch(self, batches):
            for batch in batches:
                yield batch
            self.has_run_out = True
            yield batch

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = self.has_run_out

    def train(batches, wait):
        options = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "optim": "sgd"}
        with tempfile.TemporaryDirectory() as folder:
            arguments = TrainingArguments(folder, max_steps=10**6, logging_steps=1 if wait else 500, **options)
            stop = StopAfter()
            dataset = _as_dataset(stop.watch(batches))
            trainer = OnePass(Model(64, 64), arguments, train_dataset=dataset, callbacks=[stop])
            trainer.remove_callback(PrinterCallback)
            trainer.train()

    return train, None


def lightning_loop(_):
    import lightning
    import torch
    from torch_libraries import count_one_chip

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(64, 64)

        def training_step(self, batch):
            return self.layer(batch["x"]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    def train(batches, wait):
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
        trainer.fit(Model(), torch.utils.data.DataLoader(_as_dataset(batches), None))

    count_one_chip()
    return train, None


# These serve only to measure overhead.
LIBRARY_LOOPS = {"nnx": nnx_loop, "transformers": transformers_loop, "lightning": lightning_loop}
LOOPS = {
    "jax": jax_loop,
    "keras-jax": keras_loop,
    "torch_xla": torch_xla_loop,
    "tensorflow": tensorflow_loop,
    "keras-tensorflow": keras_loop,
}
