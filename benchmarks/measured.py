"""Identify the measured records, and compare the fit and the time with the peers'.

SIPPY and jax-sysid are run too if `JAXCTRL_SYSID_PYTHON` names a Python that has them.
"""

import argparse
import functools
import time
import warnings

import numpy as np
import scipy.signal

import jaxctrl as jc
from benchmarks import shared
from benchmarks.peers import _identifiers

# Each record's order, and the reference fits of python-control's ERA, SIPPY's N4SID and jax-sysid.
RECORDS = {
    "hair_dryer": (4, [85.9, 86.0, 85.9]),
    "cd_player_arm": (4, [-55.6, 73.9, 76.7]),
    "robot_arm": (6, [71.5, 88.4, 77.6]),
    "glass_furnace": (5, [46.8, 48.3, 46.1]),
    "ball_beam": (3, [6.0, np.nan, 27.8]),
    "heat_exchanger": (4, [55.1, 55.2, 54.6]),
}


def split(name):
    """The first 60% without its means, and a function that scores (A, B, C, D) on the rest."""
    path = shared.require(shared.DATA / "sysid" / f"{name}.csv")
    table = np.genfromtxt(path, delimiter=",", names=True)
    u, y = (np.column_stack([table[x] for x in table.dtype.names if x[0] == kind]) for kind in "uy")
    cut = int(0.6 * len(u))
    u, y = u - u[:cut].mean(axis=0), y - y[:cut].mean(axis=0)

    def score(*matrices):
        errors = y - scipy.signal.dlsim((*map(np.float64, matrices), 1), u)[1]
        return np.mean(
            100 * (1 - np.sqrt(np.mean(errors[cut:] ** 2, axis=0)) / y[cut:].std(axis=0))
        )

    return u[:cut], y[:cut], score


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--choose-order", action="store_true")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "This record looks like that of an unstable plant")
    print(shared.machine())
    methods = _identifiers.METHODS if _identifiers.PYTHON else ()
    heads = "".join(f"{method:>11}: fit  warm s" for method in methods)
    print(f"record          order    fit  best peer  first s   warm s{heads}")
    fits = []
    for name, (order, peers) in RECORDS.items():
        u, y, score = split(name)
        asked, start = None if options.choose_order else order, time.perf_counter()
        system = jc.identify(u, y, asked).system
        first = time.perf_counter() - start
        warm = shared.race({"ours": lambda u=u, y=y, n=asked: jc.identify(u, y, n)}, 2)["ours"]
        fits.append(score(system.A, system.B, system.C, system.D))
        row = f"{name:15}{system.state_dim:6}{fits[-1]:7.2f}{np.nanmax(peers):11.1f}"
        row += f"{first:9.1f}{warm:9.3f}"
        for method in methods:
            call = functools.partial(_identifiers.fit, method, u, y, order)
            row += f"{score(*call()):16.4g}{shared.race({method: call}, 1)[method]:8.3f}"
        print(row, flush=True)
    means = np.nan_to_num([peers for _, peers in RECORDS.values()]).mean(axis=0)
    print(
        f"mean fit {np.mean(fits):.1f}; the peers', with an unstable model as 0: {means.round(1)}"
    )


if __name__ == "__main__":
    main()
