"""Starts the C++ runner on a model, and reads what it measured."""

import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from torchsmith.model.facts import Facts
from torchsmith.system.errors import BuildFailedError, UsageError
from torchsmith.system.process import Command, watch
from torchsmith.system.report import Reporter

CPP_FOLDER = Path(__file__).parent / "cpp"
RUNNER_SOURCES = (CPP_FOLDER / "runner.cpp",)
_ANSWER = re.compile(rb"\r?\ntorchsmith-(result|refused) ([^\r\n]*)\r?\n")


class Repeats(msgspec.Struct, frozen=True):
    """After the first call, which is timed apart."""

    warm_up: int = 2
    """TorchScript optimises a model on its second and third call."""
    runs: int | None = None
    """By default, as many as take two seconds."""


class Latency(msgspec.Struct, frozen=True):
    """In seconds."""

    runs: int
    min: float
    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Latency":
        ordered = sorted(seconds)
        p50, p90, p99 = (ordered[-(-len(ordered) * percent // 100) - 1] for percent in (50, 90, 99))
        return cls(len(ordered), ordered[0], p50, p90, p99, ordered[-1])


class Difference(msgspec.Struct, frozen=True):
    largest: float | None
    """Null if there is a mismatch."""
    tolerance: float
    mismatch: str
    """What no number expresses, such as another shape, or a NaN on one side only."""

    @property
    def size(self) -> float:
        return math.inf if self.largest is None else self.largest


class Output(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    first_values: tuple[float | None, ...]
    """Null for a NaN or an infinity."""


class Measurement(msgspec.Struct, frozen=True):
    outputs: tuple[Output, ...]
    comparisons: tuple[tuple[Difference, ...], ...]
    """Of the first call and of the last, with one entry for each output."""
    load_seconds: float
    first_seconds: float
    seconds: tuple[float, ...]
    peak_memory_bytes: int
    threads: int

    @property
    def differences(self) -> list[Difference]:
        """The worst of each output. Empty if the model is random, or the inputs were not the example's."""
        return [max(calls, key=lambda one: one.size) for calls in zip(*self.comparisons, strict=True)]

    @property
    def largest_difference(self) -> float | None:
        """Infinite for a mismatch, and None if nothing was compared."""
        return max((one.size for one in self.differences), default=None)

    @property
    def is_within_tolerance(self) -> bool | None:
        """None if nothing was compared."""
        return all(one.size <= one.tolerance for one in self.differences) if self.comparisons else None

    @property
    def latency(self) -> Latency:
        return Latency.of(self.seconds or [self.first_seconds])


def runner_flags(models: Iterable[Facts]) -> tuple[str, ...]:
    """glibc 2.41 lets a library have an executable stack only if the program asks for one too."""
    return ("-Wl,-z,execstack",) if any(one.needs.executable_stack for one in models) else ()


def run_example(
    runner: Sequence[str | Path],
    model: str | Path,
    reporter: Reporter,
    *,
    repeats: Repeats = Repeats(),  # noqa: B008 (frozen)
    environment: Mapping[str, str] | None = None,
    tolerance: float | None = None,
    threads: int | None = None,
    inputs: str | Path | None = None,
) -> Measurement:
    """`runner` ends with the built program. `inputs` is a file with another example. Paths are as the runner sees them.

    If the runner fails, its messages are relayed, and the BuildFailedError has them too.
    """
    numbers = (-1 if one is None else one for one in (repeats.warm_up, repeats.runs, threads, tolerance))
    argv = tuple(map(str, [*runner, model, inputs or model, *numbers]))
    printed, messages = io.BytesIO(), io.BytesIO()
    with reporter.step(f"Running {Path(model).name}"):
        status = watch(Command(argv, dict(environment or {})), io.BytesIO(), printed, messages)
    # The model itself may print.
    said = _ANSWER.sub(b"", printed.getvalue()) + messages.getvalue()
    reporter.relay(said)
    kind, answer = found.groups() if (found := _ANSWER.search(printed.getvalue())) else (b"", b"")
    if kind == b"refused":
        raise UsageError(
            answer.decode(errors="replace"), "Give inputs of that type and shape, or export the model with --dynamic."
        )
    if status or not kind:
        raise BuildFailedError(f"{Path(model).name} could not be run: the runner ended with status {status}").of(
            argv, said
        )
    return msgspec.json.decode(answer, type=Measurement)
