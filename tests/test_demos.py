"""The demo notebooks run from top to bottom, and each makes its point."""

import json
import runpy
from pathlib import Path

import pytest

DEMOS = Path(__file__).parents[1] / "demo_notebooks"
KERAS, TORCH = ("keras", "jax", "optax"), ("torch_xla",)
POINTS = {
    "01_quick_start": (KERAS, ["240 steps", "Keras on JAX", "val_loss"]),
    "02_three_loops": (KERAS, ["dispatch-bound", "steps_per_execution", "repeat_on_device", "8,960 steps"]),
    "03_frozen_learning_rate": (KERAS, ["lr-frozen", "Keras says that the rate is 0.071"]),
    "04_pytorch_all_chips": (TORCH, ["not-on-accelerator", "single-replica", "2 of 2 devices"]),
    "05_nan_and_zero_loss": (TORCH, ["loss-nan", "XLA_USE_BF16 is set", "loss-zero"]),
    "06_kaggle_against_colab": (KERAS, ["eight-chips", "one-chip", "lobal batch"]),
    "07_hardware_check": (KERAS, ["| 25.0% |", "| Aimed at |"]),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.needs("sklearn", *POINTS[name][0])) for name in POINTS]
)
@pytest.mark.flaky(reruns=1)
def test_a_notebook_runs(name, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    runner = runpy.run_path(str(DEMOS / "run.py"))
    shown = runner["transcript"](runner["execute"](DEMOS / f"{name}.ipynb"))
    assert [point for point in POINTS[name][1] if point not in shown] == [], shown
    assert "Could not" not in shown


def test_every_notebook_is_listed_and_saved_executed_and_small():
    assert sorted(file.stem for file in DEMOS.glob("*.ipynb")) == list(POINTS)
    for file in DEMOS.glob("*.ipynb"):
        text = file.read_text()
        assert all(cell["execution_count"] for cell in json.loads(text)["cells"] if cell["cell_type"] == "code")
        assert len(text) < 300_000
        assert "site-packages" not in text
