"""What set-up adds to a framework's own start. Target: under 200 ms.

    python benchmarks/setup_time.py [--repeats N] [FRAMEWORK ...]

A framework takes seconds to start and varies by more than the target, so two separate starts cannot show the
difference. Each sample is one fresh process: the whole of `%tpu_setup`, less the time spent inside the recipe's own
code, which is the code that a user would otherwise type.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from importlib.util import find_spec

TARGET_SECONDS = 0.2
PACKAGES = {"jax": "jax", "keras": "keras", "tensorflow": "tensorflow", "torch": "torch_xla"}

SAMPLE = """
import builtins, json, sys, time
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
shell.run_line_magic("load_ext", "tpumagic")
recipe_seconds, plain_exec = [], builtins.exec

def timed_exec(code, *namespaces, **options):
    if not getattr(code, "co_filename", "").startswith("<tpu_setup"):
        return plain_exec(code, *namespaces, **options)
    builtins.exec = plain_exec
    began = time.perf_counter()
    plain_exec(code, *namespaces)
    recipe_seconds.append(time.perf_counter() - began)
    builtins.exec = timed_exec

builtins.exec = timed_exec
began = time.perf_counter()
shell.run_line_magic("tpu_setup", sys.argv[1] + " --emulate 8 --batch 16")
whole_seconds = time.perf_counter() - began
builtins.exec = plain_exec
assert recipe_seconds, "the recipe's code was not seen running"
print(json.dumps([whole_seconds - sum(recipe_seconds), sum(recipe_seconds)]))
"""


def sample(framework: str) -> tuple[float, float]:
    """Seconds added by set-up, and seconds of the framework's own start."""
    variables = {**os.environ, "TPU_SKIP_MDS_QUERY": "1"}
    finished = subprocess.run([sys.executable, "-c", SAMPLE, framework], env=variables, capture_output=True, text=True)
    if finished.returncode:
        raise SystemExit(finished.stderr)
    added_seconds, own_seconds = json.loads(finished.stdout.splitlines()[-1])
    return added_seconds, own_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("frameworks", nargs="*", help=f"of {', '.join(PACKAGES)}; default: those installed")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    missed = False
    for framework in options.frameworks or [name for name, package in PACKAGES.items() if find_spec(package)]:
        samples = [sample(framework) for _ in range(options.repeats)]
        added_seconds = statistics.median(added for added, _ in samples)
        ratio = statistics.median((added + own) / own for added, own in samples)
        missed |= added_seconds >= TARGET_SECONDS
        print(f"{framework:<11} adds {added_seconds * 1000:4.0f} ms; {ratio:.3f}x the framework's own start")
    raise SystemExit(f"Over the target of {TARGET_SECONDS * 1000:.0f} ms." if missed else 0)


if __name__ == "__main__":
    main()
