import os
from importlib.util import find_spec

import pytest
from hypothesis import settings
from kernels import QUIET_CPU, Kernel

os.environ.update(QUIET_CPU)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        packages = [package for mark in item.iter_markers("needs") for package in mark.args]
        if packages:
            item.add_marker(pytest.mark.slow)
        if missing := [package for package in packages if not find_spec(package)]:
            item.add_marker(pytest.mark.skip(reason=f"not installed: {', '.join(missing)}"))


@pytest.fixture
def kernel(tmp_path):
    """A fresh kernel with the extension loaded, working in tmp_path."""
    with Kernel(cwd=tmp_path) as started:
        yield started
