"""Start-up code as text. The text that is shown is the text that runs, and none of it needs tpumagic."""

from tpumagic.bootstrap.plan import Plan
from tpumagic.bootstrap.recipes import for_jax, for_keras, for_tensorflow, for_torch
from tpumagic.bootstrap.recipes.script import Script, clear_kaggle_preset

_RECIPES = {"jax": for_jax, "keras": for_keras, "tensorflow": for_tensorflow, "torch": for_torch}


def write_script(plan: Plan) -> Script:
    script = Script()
    if not plan.request.spawn:  # which clears more
        clear_kaggle_preset(script, plan)
    _RECIPES[plan.framework].write(script, plan)
    return script
