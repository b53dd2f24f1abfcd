"""What import-linter's contracts in pyproject.toml cannot see."""

from graphlib import TopologicalSorter

import pytest


def test_no_cycle_passes_through_a_folders_own_init():
    grimp = pytest.importorskip("grimp")
    graph = grimp.build_graph("adacn_cuda", "triton_kernels", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert imports["adacn_cuda"]
    TopologicalSorter(imports).prepare()  # raises, and names the cycle
