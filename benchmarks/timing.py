"""The timing of `octad bench`, and what only these scripts add to it."""

import time
from collections.abc import Callable

import torch

from octad._timing import REPEATS, ROTATED_BYTES, Contender, Timing, copies_for, measure

__all__ = ["ROTATED_BYTES", "Contender", "Timing", "copies_for", "host_time", "keep_fastest", "measure"]


def keep_fastest(timings: dict[str, Timing], *peers: str) -> dict[str, Timing]:
    """Replaces each peer's variants, whose names extend its own, by the fastest of them."""
    kept = dict(timings)
    for peer in peers:
        variants = [kept.pop(name) for name in list(kept) if name.startswith(peer + " ")]
        if variants:
            kept[peer] = min(variants, key=lambda timing: timing.us)
    return kept


def host_time(call: Callable[[], object], calls: int = 200) -> Timing:
    """How long the host takes to queue an eager call, with too few calls to fill the GPU's queue."""
    samples = []
    for _ in range(REPEATS["cuda"] + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        samples.append((time.perf_counter() - start) * 1e6 / calls)
    return Timing.of(samples[1:])
