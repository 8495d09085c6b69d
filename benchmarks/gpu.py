"""All that only a GPU can show, as one table, in under nine minutes and with no network or Hydra.

    python -m benchmarks.gpu [--data FOLDER] [--out FOLDER]
    python -m benchmarks.gpu --rehearse

Each part has a process and a time limit of its own, so it survives the others' failures.
`--rehearse` runs the same code at a tiny size on a CPU, where the figures mean nothing.
The comparison with diffusers needs that package.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SECONDS = {"tests": 150, "updates": 70, "sampling": 70, "side_by_side": 130, "compiled": 400}
"""Each part in `benchmarks.gpu_parts`, and the most that it may take of the time that is left."""
TOTAL_SECONDS = 530
ROOT = Path(__file__).parents[1]


def run_part(name: str, limit: float, options: argparse.Namespace) -> bool:
    """Print the part's rows, also those from before a failure, and say whether it ended well."""
    command = [sys.executable, "-m", "benchmarks.gpu", "--part", name, "--out", str(options.out)]
    command += ["--data", options.data, *["--rehearse"] * options.rehearse]
    with tempfile.TemporaryFile("w+") as log:
        try:
            failure = (
                subprocess.run(
                    command,
                    cwd=ROOT,
                    env=os.environ | {"HF_HUB_OFFLINE": "1"},
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    timeout=limit,
                ).returncode
                and "failed"
            )
        except subprocess.TimeoutExpired:
            failure = f"was stopped after {limit:.0f} s"
        log.seek(0)
        lines = log.read().splitlines()
    (options.out / f"{name}.log").write_text("\n".join(lines))
    rows = [json.loads(line.removeprefix("ROW ")) for line in lines if line.startswith("ROW ")]
    if failure:
        rows.append([f"**The part {name} {failure}**", "".join(lines[-1:])[:120], ""])
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    return not failure


def run_here(options: argparse.Namespace) -> None:
    from benchmarks import gpu_parts

    with contextlib.ExitStack() as stack:
        if options.rehearse:
            from tests.replay import graphs_on_the_cpu

            stack.enter_context(graphs_on_the_cpu())
        scale = gpu_parts.REHEARSAL if options.rehearse else gpu_parts.FULL
        for row in getattr(gpu_parts, options.part)(scale, options.data, options.out):
            print("\nROW", json.dumps(row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", default="demo", help="a folder or a .npy file of images")
    parser.add_argument("--out", type=Path, help="for each part's log, and grids of samples")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--part", choices=SECONDS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        return run_here(options)
    options.out = (options.out or Path(tempfile.mkdtemp(prefix="revgen_gpu_"))).resolve()
    options.out.mkdir(parents=True, exist_ok=True)
    if options.data != "demo":
        options.data = str(Path(options.data).resolve())

    start = time.monotonic()
    print("| Measure | Result | Target on an H100 |\n|---|---|---|", flush=True)
    passed = [
        run_part(name, min(most, start + TOTAL_SECONDS - time.monotonic()), options)
        for name, most in SECONDS.items()
    ]
    print(f"\nThat took {time.monotonic() - start:.0f} s. Logs and samples: {options.out}")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
