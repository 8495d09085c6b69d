"""Train revgen and its rivals for the same time, and plot sample quality against sampling time.

    python -m benchmarks.compare cifar10 --flip --seeds 0 1 2 --out compare/cifar
    python -m benchmarks.compare fashion_mnist --no-labels --out compare/clothes
    python -m benchmarks.compare ~/pictures --size 32 --out compare/own
    python -m benchmarks.compare icons --init cifar10 --only revgen --minutes 3 --out compare/tuned

It runs on one core, or on a GPU if there is one. Whatever `--out` already holds is not done again,
so contenders can be run one by one with `--only`. A rival's sampler is tuned on the first seed that
is scored, and its other seeds reuse those options.
"""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

import torch

import revgen
from benchmarks import icons, standings
from benchmarks.contenders import CONTENDERS, Family
from benchmarks.judge import Judge
from revgen.storage.output import whole_file

TERMS = "data", "size", "no_labels", "flip", "init", "minutes", "samples"
"""What all the runs in one folder must share."""


def source_of(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments of a data module. The icons are first copied into a folder."""
    shared = {"labels": not options.no_labels, "flip": options.flip, "size": options.size}
    if options.data != "icons":
        return shared | {"data": options.data, "root": options.root}
    if not (folder := options.out / "images").exists():
        with whole_file(folder) as scratch:
            icons.copy_to(scratch, options.size or 32)
    return shared | {"data": folder, "channels": 3}


def score_once(judge: Judge, family: Family, passes: int, seed: int, folder: Path) -> None:
    """Write one run's scores and grid, unless they are there."""
    stem = f"{family.name}, {passes} passes, seed "
    if not (path := folder / f"{stem}{seed}.json").exists():
        other = next(folder.glob(f"{stem}*.json"), None)
        options = json.loads(other.read_text())["options"] if other else judge.tune(family, passes)
        row = judge.score(family, passes, options, path.with_suffix(".png"))
        path.write_text(json.dumps(row, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", help="icons, a named set, a folder or a .npy file")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--root", help="a copy on disk of the named set")
    parser.add_argument("--size", type=int)
    parser.add_argument("--no-labels", action="store_true", help="ignore the classes")
    parser.add_argument("--flip", action="store_true", help="mirror half of the training images")
    parser.add_argument("--init", help="a model for revgen to fine-tune")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="one run for each")
    parser.add_argument("--minutes", type=float, default=10, help="of training, for each")
    parser.add_argument("--samples", type=int, default=2000, help="for each score")
    parser.add_argument("--only", nargs="*", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--passes", nargs="+", type=int, help="score only these")
    options = parser.parse_args()
    if options.init and options.only != ["revgen"]:
        parser.error("--init needs --only revgen.")
    torch.set_num_threads(1)
    (options.out / "scores").mkdir(parents=True, exist_ok=True)

    terms = json.dumps([vars(options)[key] for key in TERMS])
    if (record := options.out / "terms.json").exists() and record.read_text() != terms:
        parser.error(f"{options.out} was made with {record.read_text()}. Give another --out.")
    record.write_text(terms)

    source = source_of(options)
    judge = Judge(revgen.ImageDataModule(**source).images, options.samples, options.out)
    for seed, name in itertools.product(options.seeds, options.only):
        torch.manual_seed(seed)
        folder = options.out / f"{name}_{seed}"
        arguments = source | {"seed": seed} | ({"init": options.init} if options.init else {})
        for family in CONTENDERS[name](arguments, options.minutes, folder):
            for passes in sorted({*family.passes} & {*(options.passes or family.passes)}):
                score_once(judge, family, passes, seed, options.out / "scores")

    floor = judge.floor()
    rows = [json.loads(path.read_text()) for path in (options.out / "scores").glob("*.json")]
    print(standings.table(floor, rows), standings.ratios(floor, rows), sep="\n\n")
    standings.plot(floor, rows, options.out / "comparison.png")


if __name__ == "__main__":
    main()
