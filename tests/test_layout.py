"""Which packages may import which."""

import subprocess
import sys

import pytest

IMPORT_ALL = """
import importlib, pkgutil, sys
package = importlib.import_module(sys.argv[1])
for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
    # The importer runs in a process of its own, and the CLI needs only its commands.
    if ".importing." not in module.name or module.name.endswith((".commands", ".report")):
        importlib.import_module(module.name)
print(*sys.modules)
"""


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("lwt_engine", {"lwt_server", "fastapi", "starlette", "uvicorn", "pydantic", "tokenizers"}),
        ("lwt_server", {"torch", "numba"}),
    ],
)
def test_imports(package, forbidden):
    modules = subprocess.check_output(
        [sys.executable, "-c", IMPORT_ALL, package], text=True
    ).split()
    assert f"{package}.errors" in modules
    assert forbidden.isdisjoint(modules)
