"""What import-linter's contracts in pyproject.toml cannot see."""

import sys
from graphlib import TopologicalSorter

import pytest


def test_no_cycle_passes_through_a_folders_own_init(monkeypatch):
    grimp = pytest.importorskip("grimp")
    monkeypatch.delitem(sys.modules, "adacn_cuda")  # once imported, its path has the whole checkout
    graph = grimp.build_graph("adacn_cuda", "triton_kernels", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert imports["adacn_cuda"] and "adacn_cuda.tests" not in imports
    TopologicalSorter(imports).prepare()  # raises, and names the cycle
