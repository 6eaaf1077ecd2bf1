"""Time every public feature beside its fastest peer, and sum up each feature's rows.

Each area is a module whose `rows(rng)` yields `Row`s. It runs in a process of its own, since
peers change JAX's settings. Another seed draws other inputs.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # on small matrices this is a peer's best

import pandas as pd

from benchmarks import shared
from benchmarks.peers import harness

AREAS = sorted({path.stem for path in Path(__file__).parent.glob("[!_]*.py")} - {"harness"})


def summary(table):
    counted = table[table["counts"]].groupby("feature", sort=False)
    columns = {
        "rows": counted.size(),
        "mean": counted["speed-up"].agg(shared.geometric_mean),
        "least": counted["speed-up"].min(),
        "slowest first call, s": counted["first"].max(),
    }
    return pd.DataFrame(columns).round(2).to_string()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--areas", nargs="+", choices=AREAS, default=AREAS)
    parser.add_argument("--only", default="", help="a pattern to find in 'feature way size'")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--csv", type=Path, help="a file for the rows")
    options = parser.parse_args()
    print("Warm ms, ours and the peer's; speed-up (* all dispatch); first calls in s; the peer")
    context, records = multiprocessing.get_context("spawn"), []
    for area in options.areas:
        with ProcessPoolExecutor(1, context) as pool:
            records += pool.submit(harness.run_area, area, options.only, options.seed).result()
    if not records:
        parser.error(f"no row matches {options.only!r}")
    print(f"\n{summary(table := pd.DataFrame(records))}\n{shared.machine()}")
    if options.csv:
        table.to_csv(options.csv, index=False)


if __name__ == "__main__":
    main()
