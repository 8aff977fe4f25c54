"""What importing and the first calls may not need or do."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import octad

pytestmark = pytest.mark.slow

FIRST_CALLS = """
import json, os, resource, sys, time
import torch

def watch(event, arguments):
    starts = event in ("subprocess.Popen", "os.system", "os.exec", "os.fork", "os.posix_spawn")
    writes = event == "os.mkdir" or event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if starts or writes:
        events.append(f"{event} {arguments[0] if arguments else ''}")

def libraries():
    with open("/proc/self/maps") as maps:
        return {line.split()[-1] for line in maps if ".so" in line}

events, values, seconds, device = [], set(), [], sys.argv[1]
children = resource.getrusage(resource.RUSAGE_CHILDREN)  # Also counts what compiled code starts.
sys.addaudithook(watch)
import octad
had_context = torch.cuda.is_initialized() or device != "cpu" and torch._C._cuda_hasPrimaryContext(0)

codes = torch.ones(4096, 4096, device=device).to(torch.float8_e4m3fn)
w = octad.QTensor.from_codes(codes, torch.full((32, 32), 0.5, device=device), "e4m3:128x128")
layer = octad.nn.Linear(w, activations="e4m3:1x128")
inputs = [torch.ones(m, 4096, dtype=torch.bfloat16, device=device) for m in (1, 7, 129, 4097)]
inputs[0].cpu()
before = libraries()
for x in inputs:
    for _ in range(2):
        start = time.perf_counter()
        y = layer(x).cpu()
        seconds.append(time.perf_counter() - start)
        values.update(end.item() for end in y.aminmax())
print("first and second calls, in ms:", [round(1e3 * each, 1) for each in seconds], file=sys.stderr)

generator = torch.Generator().manual_seed(0)
weight, x = (torch.randn(rows, 128, generator=generator).to(device, torch.bfloat16) for rows in (128, 4))
small = octad.nn.Linear(octad.quantize(weight, "e4m3:128x128"), activations="e4m3:1x128")
print(json.dumps({
    "values": sorted(values),
    "small_product": small(x).tolist(),
    "events": events,
    "had_children": resource.getrusage(resource.RUSAGE_CHILDREN) != children,
    "had_context": had_context,
    "late_libraries": sorted(libraries() - before),
    "heavy_imports": sorted({"transformers", "typer", "torch._dynamo"} & set(sys.modules)),
    "openmp_runtimes": sum(os.path.basename(path).startswith(("libgomp", "libomp", "libiomp")) for path in libraries()),
}))
"""


def test_first_calls_need_no_compiler_and_leave_no_trace(fast_backend, python, tmp_path):
    """With `-s` it also prints how long the first and the second call take, for each number of tokens."""
    device, generator = fast_backend.device, torch.Generator().manual_seed(0)
    weight, x = (torch.randn(rows, 128, generator=generator).to(device, torch.bfloat16) for rows in (128, 4))
    usual = octad.nn.Linear(octad.quantize(weight, "e4m3:128x128"), activations="e4m3:1x128")(x)

    home = tmp_path / "home"
    home.mkdir(mode=0o555)
    # The driver's own cache is switched off, since it makes its index whether or not anything is compiled.
    bare = {"PATH": "", "CUDA_HOME": "/nonexistent", "HOME": str(home), "CUDA_CACHE_DISABLE": "1"}
    process = python("-c", FIRST_CALLS, str(device), TMPDIR=str(tmp_path), **bare)
    print(process.stderr)
    assert process.returncode == 0
    assert json.loads(process.stdout) == {
        "values": [2048],
        "small_product": usual.tolist(),
        "events": [],
        "had_children": False,
        "had_context": False,
        "late_libraries": [],
        "heavy_imports": [],
        "openmp_runtimes": 1,
    }
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


OTHER_TORCH = """
import sys, types, torch
other = sys.modules["torch"] = types.ModuleType("torch")
other.__version__ = type(torch.__version__)(sys.argv[1])
import octad
"""


def test_too_old_a_torch_is_named_before_anything_else_of_it_is_used(python):
    process = python("-c", OTHER_TORCH, "2.8.1")
    assert "ImportError: octad needs torch 2.9 or newer, found 2.8.1" in process.stderr


def test_a_module_that_does_not_load_is_explained(python, tmp_path):
    shutil.copytree(Path(octad.__file__).parent, tmp_path / "octad", ignore=shutil.ignore_patterns("*.so"))
    last_line = python("-c", OTHER_TORCH, "2.9.0a0").stderr.splitlines()[-1]
    assert re.match(r"ImportError: .* torch 2.9 or newer \(found 2.9.0a0\).*liboctad_torch.so", last_line)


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
    # Symbols of the system's libraries carry a version, after an @. What torch added after 2.9 starts with `torch_`.
    undefined = [line.split()[-1] for line in inspect_module("nm", "--dynamic", "--undefined-only") if " U " in line]
    assert [name for name in undefined if "@" not in name and not name.startswith("aoti_torch_")] == []
