"""Train revgen and its rivals for the same time, and plot sample quality against sampling time.

    python -m benchmarks.compare fashion_mnist --root FOLDER --out compare/clothes
    python -m benchmarks.compare photographs --size 32 --out compare/photographs
    python -m benchmarks.compare ~/pictures --out compare/own

It runs on one core, or on a GPU if there is one. Whatever `--out` already holds is not done again,
so contenders can be run one by one with `--only`.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

import revgen
from benchmarks import colour, standings
from benchmarks.contenders import CONTENDERS
from benchmarks.judge import Judge
from revgen.storage.output import whole_file


def source_of(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments of a data module. The colour sets are written as folders."""
    if options.data not in colour.SETS:
        return {"data": options.data, "root": options.root, "size": options.size}
    if not (folder := options.out / "images").exists():
        with whole_file(folder) as scratch:
            colour.SETS[options.data](scratch, options.size or 32)
    return {"data": folder}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", help="photographs, icons, a named set, a folder or a .npy file")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--root", help="a copy on disk of the named set")
    parser.add_argument("--size", type=int)
    parser.add_argument("--minutes", type=float, default=10, help="of training, for each")
    parser.add_argument("--samples", type=int, default=2000, help="for each score")
    parser.add_argument("--only", nargs="*", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--passes", nargs="+", type=int, help="score only these")
    options = parser.parse_args()
    torch.set_num_threads(1)
    (options.out / "scores").mkdir(parents=True, exist_ok=True)

    terms = json.dumps([options.data, options.size, options.minutes, options.samples])
    if (record := options.out / "terms.json").exists() and record.read_text() != terms:
        parser.error(f"{options.out} was made with {record.read_text()}. Give another --out.")
    record.write_text(terms)

    source = source_of(options)
    judge = Judge(revgen.ImageDataModule(**source).images, options.samples, options.out)
    for name in options.only:
        torch.manual_seed(0)
        for family in CONTENDERS[name](source, options.minutes, options.out / name):
            for passes in options.passes or family.passes:
                path = options.out / "scores" / f"{family.name}, {passes}.json"
                if passes in family.passes and not path.exists():
                    path.write_text(json.dumps(judge.best_of(family, passes, path), indent=2))

    floor = judge.floor()
    rows = [json.loads(path.read_text()) for path in (options.out / "scores").glob("*.json")]
    rows.sort(key=lambda row: (row["name"], row["passes"]))
    print(standings.table([floor, *rows]), standings.targets(floor, rows), sep="\n\n")
    standings.plot(floor, rows, options.out / "comparison.png")


if __name__ == "__main__":
    main()
