"""The shape of the packages, and what they import at run time. `make lint` holds their layers."""

import importlib
import pkgutil
import subprocess
import sys

import pytest

IMPORT_ALL = """
import importlib, pkgutil, sys
package = importlib.import_module(sys.argv[1])
for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
    # The importer runs in a process of its own, and the CLI needs only its commands.
    name = module.name
    is_importer = ".importing." in name and not name.endswith((".commands", ".report"))
    is_extra = ".cluster." in name or name.endswith(".postgresql")
    if not (is_importer or is_extra):
        importlib.import_module(module.name)
print(*sys.modules)
"""


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("lwt_engine", {"lwt_server", "fastapi", "starlette", "uvicorn", "pydantic", "tokenizers"}),
        ("lwt_server", {"torch", "numba", "ray", "psycopg"}),
        ("lwt_client", {"lwt_server", "lwt_engine"}),
    ],
)
def test_imports(package, forbidden):
    modules = subprocess.check_output(
        [sys.executable, "-c", IMPORT_ALL, package], text=True
    ).split()
    assert any(module.startswith(f"{package}.") for module in modules)
    assert forbidden.isdisjoint(modules)


@pytest.mark.parametrize(("package", "limit"), [("lwt_server", 10), ("lwt_engine", 6)])
def test_few_modules_lie_outside_the_packages_of_the_stages(package, limit):
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__)
    assert 0 < len([module for module in modules if not module.ispkg]) <= limit
