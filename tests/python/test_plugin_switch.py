"""The entry points of the plugins, without the engines. Those with them are in `serving`."""

import importlib.metadata

import pytest

GROUPS = {"sglang.srt.plugins": "OCTAD_SGLANG", "vllm.general_plugins": "OCTAD_VLLM"}


def entry_point(group):
    (found,) = importlib.metadata.entry_points(group=group, name="octad")
    return found


def test_a_plugin_that_is_off_imports_nothing(python):
    calls = "; ".join(f"{entry_point(group).value.replace(':', '.')}()" for group in GROUPS)
    imported = "sorted({'octad', 'sglang', 'torch', 'vllm'} & set(sys.modules))"
    result = python("-c", f"import sys, _octad_plugins; {calls}; print({imported})", OCTAD_SGLANG="", OCTAD_VLLM="Off")
    assert (result.stdout, result.stderr) == ("[]\n", "")


@pytest.mark.parametrize(("group", "switch"), GROUPS.items())
def test_a_switch_with_an_unknown_value_stops_the_engine(monkeypatch, group, switch):
    monkeypatch.setenv(switch, "maybe")
    with pytest.raises(SystemExit, match=f"{switch}='maybe'.*expected 1, 0 or any-version"):
        entry_point(group).load()()
