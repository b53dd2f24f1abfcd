"""Keeps a checkout, which Python finds first when run from its root, from hiding an install."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def defer_to_installed_copy() -> bool:
    """Imports the installed package in place of an unbuilt checkout, and says whether it did."""
    package, here = "adacn_cuda", Path(__file__).resolve().parent
    if not (here.parent / "csrc").is_dir():
        return False
    elsewhere = [entry for entry in sys.path if Path(entry).resolve() != here.parent]
    installed = PathFinder.find_spec(package, elsewhere)
    if PathFinder.find_spec("_C", [str(here)]) or not (installed and installed.loader):
        sys.modules[package].__path__.append(str(here.parent))  # where triton_kernels/ is
        return False
    del sys.modules[__name__]
    sys.modules[package] = module_from_spec(installed)
    installed.loader.exec_module(sys.modules[package])
    return True
