"""The latency that `model run` reports, against a plain C++ loop over the same file."""

import json
import os
import statistics
import subprocess
from pathlib import Path

from benchmarks.builders import TORCHSMITH
from torchsmith.sdk.spec import DEFAULT_RELEASE

FILES = Path(__file__).parent / "model_files"
# Each with the side of its image, and the calls in one round.
MODELS = {"resnet18": (224, 30), "small": (32, 5000)}


def print_table(python: Path, scratch: Path, rounds: int) -> None:
    def output_of(*argv: object) -> str:
        # A background task would share the cores with the loops.
        environment = {**os.environ, "TORCHSMITH_FOLLOW_UP": "0"}
        return subprocess.check_output(list(map(str, argv)), cwd=scratch, env=environment, text=True)

    sdk = f"--sdk={DEFAULT_RELEASE}"
    loop = output_of(TORCHSMITH, "build", FILES / "loop.cpp", "--release", sdk).strip()
    print("\n| Model | A plain loop | `model run` | Ratio |\n|---|---|---|---|")
    for name, (side, runs) in MODELS.items():
        for model in (f"{name}.pt", f"{name}.pt2"):
            output_of(
                TORCHSMITH, "model", "export", f"{FILES / 'nets.py'}:{name}", "-o", model, "--python", python, sdk
            )
            plain, ours = [], []
            for _ in range(rounds):
                report = json.loads(output_of(TORCHSMITH, "model", "run", model, f"--runs={runs}", "--json", sdk))
                ours.append(report["latency"]["p50"])
                plain.append(float(output_of(loop, model, side, runs)))
            ratio = statistics.median(one / other for one, other in zip(ours, plain, strict=True))
            cells = (f"{statistics.median(seconds) * 1e3:.3g} ms" for seconds in (plain, ours))
            print(f"| `{model}` | {' | '.join(cells)} | {ratio:.2f} |", flush=True)
