"""What importing and the first calls may not need or do."""

import json
import subprocess
from pathlib import Path

import pytest

import octad

pytestmark = pytest.mark.slow

FIRST_CALLS = """
import json, os, sys
import torch

def watch(event, arguments):
    starts = event in ("subprocess.Popen", "os.system", "os.exec", "os.fork", "os.posix_spawn")
    writes = event == "os.mkdir" or event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if starts or writes:
        events.append(f"{event} {arguments[0] if arguments else ''}")

events, device = [], sys.argv[1]
sys.addaudithook(watch)
import octad
had_context = torch.cuda.is_initialized() or device != "cpu" and torch._C._cuda_hasPrimaryContext(0)

codes = torch.ones(512, 512, device=device).to(torch.float8_e4m3fn)
w = octad.QTensor.from_codes(codes, torch.full((4, 4), 0.5, device=device), "e4m3:128x128")
layer = octad.nn.Linear(w, activations="e4m3:1x128")
results = [layer(torch.ones(m, 512, dtype=torch.bfloat16, device=device)) for m in (1, 7, 129, 4097)]
with open("/proc/self/maps") as maps:
    libraries = {line.split()[-1] for line in maps}
print(json.dumps({
    "values": torch.cat(results).unique().tolist(),
    "events": events,
    "had_context": had_context,
    "heavy_imports": sorted({"transformers", "typer", "torch._dynamo"} & set(sys.modules)),
    "openmp_runtimes": sum(os.path.basename(path).startswith(("libgomp", "libomp", "libiomp")) for path in libraries),
}))
"""


def test_first_calls_need_no_compiler_and_leave_no_trace(device, python, tmp_path):
    # The driver's own cache is switched off, since it makes its index whether or not anything is compiled.
    bare = {"PATH": "", "CUDA_HOME": "/nonexistent", "HOME": str(tmp_path), "CUDA_CACHE_DISABLE": "1"}
    process = python("-c", FIRST_CALLS, str(device), TMPDIR=str(tmp_path), **bare)
    assert process.returncode == 0, process.stderr
    expected = {"values": [256], "events": [], "had_context": False, "heavy_imports": [], "openmp_runtimes": 1}
    assert json.loads(process.stdout) == expected
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_too_old_a_torch_is_named(python):
    process = python("-c", "import torch; torch.__version__ = type(torch.__version__)('2.8.1'); import octad")
    assert "ImportError: octad needs torch 2.9 or newer, found 2.8.1" in process.stderr


def inspect_module(*command):
    module = Path(octad.__file__).with_name("liboctad_torch.so")
    return subprocess.run([*command, module], capture_output=True, text=True, check=True).stdout.splitlines()


def test_the_module_exports_only_its_own_names():
    exported = [line.split()[-1] for line in inspect_module("nm", "--dynamic", "--defined-only")]
    assert "octad_parse_format" in exported
    assert [name for name in exported if not name.startswith("octad_")] == []


def test_the_module_needs_no_python_no_driver_and_only_the_c_interface_of_torch():
    needed = [line.split()[-1] for line in inspect_module("objdump", "--private-headers") if "NEEDED" in line]
    assert [name for name in needed if any(part in name for part in ("torch", "c10", "cu", "python"))] == [
        "libtorch_cpu.so"
    ]
    # Symbols of the system's libraries carry a version, after an @.
    undefined = [line.split()[-1] for line in inspect_module("nm", "--dynamic", "--undefined-only") if " U " in line]
    assert [name for name in undefined if "@" not in name and not name.startswith("aoti_torch_")] == []
