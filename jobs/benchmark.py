"""Times cate_spark beside its rivals on generated records, and checks that their answers agree.

Run it on an idle machine, after `pip install ".[benchmark]"`. docs/figures.md has the results.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from benchmarks import launcher, online, scoring, selection, training, trees, vendors
from benchmarks.bench import Bench
from benchmarks.portfolio import Narrow, Wide

from cate_spark.spark.session import spark_session

BESIDE_RIVALS = {
    selection.counts: 5_000_000,
    selection.selection: 1_000_000,
    selection.mrmr: 1_000_000,
    trees.trees: 250_000,
    scoring.score: 5_000_000,
}
DEFAULT_ROWS = BESIDE_RIVALS | {
    scoring.cap: 5_000_000,
    scoring.incumbent: 5_000_000,
    scoring.claims: 2_000_000,
    scoring.reasons: 2_000_000,
    vendors.vendors: 5_000_000,
    launcher.launcher: 20_000,
    online.decide: 5_000,
    scoring.growth: 10_000_000,
    scoring.cores: 2_000_000,
    scoring.nights: 200_000,
    training.train: 1_000_000,
    training.sample: 1_000_000,
    training.waterfall: 200_000,
}
CASES = {case.__name__: case for case in DEFAULT_ROWS}


def main() -> None:
    listing = "\n".join(f"  {name:<10} {(case.__doc__ or '')}" for name, case in CASES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"cases:\n{listing}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="by default, the first five")
    parser.add_argument("--rows", type=int, help="in place of each case's own number")
    parser.add_argument(
        "--table",
        choices=["wide", "narrow"],
        default="wide",
        help="wide, the default, has 60 columns and string ids; narrow has 23 and whole-number ids",
    )
    shape = parser.add_argument_group("the shape of the wide table")
    shape.add_argument("--products", type=int, default=Wide.products)
    shape.add_argument("--priced-columns", type=int, default=Wide.priced_columns)
    shape.add_argument("--largest-segment", type=float, default=Wide.largest_segment)
    parser.add_argument(
        "--folder", type=Path, help="keeps the tables and the model, for the same portfolio's next run"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no case is named {unknown.pop()!r}; choose from {', '.join(CASES)}")

    wide = Wide(arguments.products, arguments.priced_columns, arguments.largest_segment)
    if arguments.table == "narrow" and wide != Wide():
        parser.error("--products, --priced-columns and --largest-segment shape only the wide table")

    with tempfile.TemporaryDirectory() as scratch, spark_session() as spark:
        folder = (arguments.folder or Path(scratch)).resolve()
        bench = (
            Bench(spark, folder, wide)
            if arguments.table == "wide"
            else Bench(spark, folder / "narrow", Narrow())
        )
        bench.folder.mkdir(parents=True, exist_ok=True)
        for case in [CASES[name] for name in arguments.cases] or BESIDE_RIVALS:
            rows = arguments.rows or DEFAULT_ROWS[case]
            print(f"\n{case.__name__}, {rows:,} rows", flush=True)
            case(bench, rows)


if __name__ == "__main__":
    main()
