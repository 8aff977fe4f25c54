"""Collects timings, prints them as tables and writes them as JSON."""

import json
import platform
import re
import statistics
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from timing import Timing

Record = dict[str, Any]


class Report:
    def __init__(self, device: str, path: Path | None) -> None:
        self.records: list[Record] = []
        self._path = path
        self._machine = {"hardware": hardware(device), "torch": torch.__version__}
        print(self._machine["hardware"], "| torch", torch.__version__)

    def add(self, m: int, n: int, k: int, timings: dict[str, Timing], **notes: str) -> None:
        """Writes the file each time, so an interrupted run keeps what it measured."""
        self.records += [
            {"name": name, "m": m, "n": n, "k": k, **asdict(timing), **notes} for name, timing in timings.items()
        ]
        if self._path is not None:
            self._path.write_text(json.dumps({**self._machine, "records": self.records}, indent=1))

    def print_times(self) -> None:
        rows = {}
        for name in dict.fromkeys(record["name"] for record in self.records):
            rows[name] = {
                m: f"{statistics.geometric_mean(us.values()):.1f}" for m, us in times_of(self.records, name).items()
            }
        self._print("Microseconds a call: geometric mean over the shapes that each ran", rows)
        print(f"Median spread of the repeats: {statistics.median(record['spread'] for record in self.records):.1%}")

    def print_ratios(self, pairs: list[tuple[str, str]]) -> None:
        rows = {}
        for ours, peer in pairs:
            by_m = ratios_of(self.records, ours, peer)
            if by_m:
                rows[f"{peer} / {ours}"] = {
                    m: f"{statistics.geometric_mean(each):.2f} ({min(each):.2f})" for m, each in by_m.items()
                }
        self._print("Ratios of times on the same shapes: geometric mean (worst shape)", rows)

    def _print(self, title: str, rows: dict[str, dict[int, str]]) -> None:
        tokens = sorted({record["m"] for record in self.records})
        width = max(map(len, rows), default=1)
        print(f"\n{title}\n{'M':{width}}" + "".join(f"{m:>14}" for m in tokens))
        for name, cells in rows.items():
            print(f"{name:{width}}" + "".join(f"{cells.get(m, '-'):>14}" for m in tokens))


def times_of(records: list[Record], name: str) -> dict[int, dict[tuple[int, int], float]]:
    """By M, then by shape."""
    times: dict[int, dict[tuple[int, int], float]] = {}
    for record in records:
        if record["name"] == name:
            times.setdefault(record["m"], {})[record["n"], record["k"]] = record["us"]
    return times


def ratios_of(records: list[Record], ours: str, peer: str) -> dict[int, list[float]]:
    """By M, the peer's time over ours for each shape that the peer ran."""
    own = times_of(records, ours)
    return {
        m: [us / own[m][shape] for shape, us in times.items()]
        for m, times in times_of(records, peer).items()
        if m in own
    }


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"
