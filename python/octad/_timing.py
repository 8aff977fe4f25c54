"""One way to time calls on a GPU or a CPU, with cold weights."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

# Four times an H100's L2, and beyond the last-level cache that a few CPU cores get.
ROTATED_BYTES = 200_000_000
REPEATS = {"cuda": 7, "cpu": 21}
# Long prompts on a CPU stop at fewer repeats once this much time has passed.
FEWEST_REPEATS = 3
PATIENCE_S = 6


@dataclass(frozen=True)
class Contender:
    """`call(i)` works on copy i of the weights. If `expected` is given, the call's result is checked against it."""

    call: Callable[[int], object]
    copies: int
    expected: torch.Tensor | None = None
    # In relative L2. Rounding the output to bf16 gives 1.7e-3, and rounding the weights too 2.4e-3.
    tolerance: float = 3e-3


@dataclass(frozen=True)
class Timing:
    """The median time of a call, and the range of the repeats as a share of it."""

    us: float
    spread: float

    @classmethod
    def of(cls, samples_us: list[float]) -> "Timing":
        median = statistics.median(samples_us)
        return cls(median, (max(samples_us) - min(samples_us)) / median)


def copies_for(weight_bytes: int, at_least: int = 2) -> int:
    return max(at_least, -(-ROTATED_BYTES // weight_bytes))


def measure(contenders: dict[str, Contender], device: str) -> dict[str, Timing]:
    """Checks each contender, then times them in turns, so that a drifting clock treats all alike."""
    for name, contender in contenders.items():
        _check(name, contender)
    timers = {name: (_gpu_timer if device == "cuda" else _cpu_timer)(each) for name, each in contenders.items()}
    rounds: list[dict[str, float]] = []
    deadline = time.perf_counter() + PATIENCE_S
    while len(rounds) <= (REPEATS[device] if device == "cuda" or time.perf_counter() < deadline else FEWEST_REPEATS):
        rounds.append({name: timer() for name, timer in timers.items()})
    return {name: Timing.of([one[name] for one in rounds[1:]]) for name in contenders}


def _check(name: str, contender: Contender) -> None:
    result = contender.call(contender.copies - 1)
    if contender.expected is None:
        return
    assert isinstance(result, torch.Tensor)
    error = (result.float() - contender.expected).norm() / contender.expected.norm()
    if not error < contender.tolerance:
        raise ArithmeticError(f"{name} is wrong: its relative error is {error:.1e}")


def _gpu_timer(contender: Contender) -> Callable[[], float]:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        contender.call(0)
        graph.capture_begin()
        for copy in range(contender.copies):
            contender.call(copy)
        graph.capture_end()
    torch.cuda.synchronize()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def replay() -> float:
        # About 2 ms, which hides the graph's launch.
        torch.cuda._sleep(4_000_000)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / contender.copies

    return replay


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _cpu_timer(contender: Contender) -> Callable[[], float]:
    def run() -> float:
        start = time.perf_counter()
        for copy in range(contender.copies):
            contender.call(copy)
        return (time.perf_counter() - start) * 1e6 / contender.copies

    return run
