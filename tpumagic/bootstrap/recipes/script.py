"""A recipe's product: the code to run, in steps, and the names that it defines."""

import os
from dataclasses import dataclass, field
from textwrap import dedent
from typing import Literal

from tpumagic.bootstrap.plan import Plan

# "once": what it made is kept when set-up runs again. "before start": left out if the runtime is already running.
When = Literal["always", "once", "before start"]


@dataclass(frozen=True)
class Step:
    code: str
    when: When


@dataclass
class Script:
    steps: list[Step] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    _variables: list[str] = field(default_factory=list)

    def add(self, code: str, *, defines: str = "", when: When = "always") -> None:
        if self._variables:
            lines, self._variables = self._variables, []
            self.steps.append(Step("\n".join(["import os", "", *lines, ""]), "always"))
        self.steps.append(Step(dedent(code).removeprefix("\n").rstrip(" ").removesuffix("\n"), when))
        self.names += defines.split()

    def extend(self, lines: str) -> None:
        """Continues the last step, with the indentation given."""
        last = self.steps.pop()
        self.steps.append(Step(f"{last.code}\n{lines}", last.when))

    def change_environment(self, line: str) -> None:
        """For before the first step: frameworks read their variables as they are imported."""
        self._variables.append(line)


def clear_kaggle_preset(script: Script, plan: Plan) -> None:
    # On Kaggle the line stays after it has run once, so that the code still suits a fresh kernel.
    preset = os.environ.get("TPU_PROCESS_ADDRESSES", "local" if plan.host.platform == "Kaggle" else None)
    # The preset also keeps libtpu from asking a metadata server, so it may go only if something else does that.
    if plan.on_tpu and preset == "local" and os.environ.get("TPU_SKIP_MDS_QUERY"):
        script.change_environment('os.environ.pop("TPU_PROCESS_ADDRESSES", None)  # it turns off the TPU\'s metrics')


def define_batch_size(script: Script, plan: Plan) -> None:
    if plan.request.batch:
        script.add(f"BATCH_SIZE = {plan.request.batch} * REPLICAS", defines="BATCH_SIZE")


def seed_python_and_numpy(script: Script, seed: int) -> None:
    script.add(f"""

        import random
        import numpy as np

        random.seed({seed})
        np.random.seed({seed})
    """)


def configure_keras(script: Script, plan: Plan, keras: str) -> None:
    """Precision and seed. `keras` is the name that Keras has in the script."""
    if plan.precision:
        policy = "mixed_bfloat16" if plan.precision == "bf16" else "float32"
        script.add(f'{keras}.mixed_precision.set_global_policy("{policy}")')
    if plan.request.seed is not None:
        script.add(f"{keras}.utils.set_random_seed({plan.request.seed})")
