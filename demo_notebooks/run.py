"""Run a demo notebook without a browser, and print what it shows.

python demo_notebooks/run.py 01_quick_start.ipynb [--update]

With --update, the notebook is saved with its new outputs.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def execute(path):
    """The executed notebook. Files that it writes go to a temporary folder."""
    notebook = nbformat.read(path, as_version=4)
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(notebook, timeout=900, record_timing=False, store_widget_state=False)
        client.execute(cwd=folder)
        for cell in notebook.cells:
            if "outputs" in cell:  # the libraries' log lines hold this machine's paths
                cell.outputs = [out for out in cell.outputs if out.get("name") != "stderr" and shown_text(out).strip()]
        return nbformat.reads(nbformat.writes(notebook).replace(folder + os.sep, ""), as_version=4)


def shown_text(output):
    return output.get("text") or output.get("data", {}).get("text/plain", "")


def transcript(notebook):
    return "\n".join(shown_text(output) for cell in notebook.cells for output in cell.get("outputs", ()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("notebook", choices=sorted(file.name for file in Path(__file__).parent.glob("*.ipynb")))
    parser.add_argument("--update", action="store_true")
    options = parser.parse_args()
    executed = execute(path := Path(__file__).with_name(options.notebook))
    print(transcript(executed))
    if options.update:
        nbformat.write(executed, path)
