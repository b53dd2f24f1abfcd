"""Python and the extension agree on every record, constant and pass."""

import sys
from types import SimpleNamespace

import pytest

from adacn_cuda import records
from adacn_cuda.backends import native


def test_the_extension_declares_what_python_does():
    declared = native.extension().declarations
    assert records.disagreements(declared) == []
    assert sorted(records.disagreements({})) == sorted(declared)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("AdaCNGroup", lambda old: (old[0].replace("eps, rho", "rho, eps"), old[1])),
        ("AdaCNArgs", lambda old: (old[0], old[1] - 0.5)),
        ("PASSES", lambda old: old[1:]),
        ("TILE", lambda old: old * 2),
    ],
)
def test_a_stale_extension_is_not_used(name, edit, monkeypatch):
    declared = native.extension().declarations
    stale = SimpleNamespace(declarations=declared | {name: edit(declared[name])})
    monkeypatch.setitem(sys.modules, "adacn_cuda._C", stale)
    module, reason = native._load.__wrapped__()
    assert module is None and f"another {name}; reinstall" in reason
