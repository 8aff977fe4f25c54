"""`octad info`."""

import sys

import torch

from octad import _native
from octad.cli._report import JsonOption, print_json, print_rows


def info(as_json: JsonOption = False) -> None:
    """Show this build, and the kernels that each device gets."""
    versions = {"octad": _native.version(), "torch": str(torch.__version__)}
    cuda_build = _native.cuda_build() or None
    devices = [_describe(torch.device("cpu"), f"{torch.get_num_threads()} threads")]
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        devices.append(_describe(torch.device("cuda", index), torch.cuda.get_device_name(index)))
    if as_json:
        print_json({**versions, "cuda_build": cuda_build, "devices": devices})
        return
    rows = {**versions, "CUDA build": cuda_build or "none: built for CPUs only"}
    for device in devices:
        kernels = f"{device['kernels']} kernels" if device["kernels"] else f"no kernels: {device['problem']}"
        rows[str(device["device"])] = f"{device['name']}, {kernels}"
    print_rows(rows, sys.stdout)


def _describe(device: torch.device, name: str) -> dict[str, str | None]:
    try:
        kernels, problem = _native.kernel_family(device), None
    except RuntimeError as error:  # A GPU that this build cannot use is a finding, not a failure.
        kernels, problem = None, str(error)
    return {"device": str(device), "name": name, "kernels": kernels, "problem": problem}
