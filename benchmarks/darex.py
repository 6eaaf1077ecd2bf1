"""The Riccati solver's relative error on the DAREX collection, in both precisions."""

import jax
import numpy as np

import jaxctrl as jc
from benchmarks import shared


def outcome(problem, expected, double):
    with jax.enable_x64(double):
        try:
            P = np.float64(jc.solve_dare(*problem))
        except jc.JaxctrlError as error:
            return type(error).__name__
    return f"{np.linalg.norm(P - expected, 2) / np.linalg.norm(expected, 2):.0e}"


def main():
    print(shared.machine())
    print(f"{'case':16}{'n':>4}{'float64':>16}{'float32':>16}")
    for name, problem, expected in shared.riccati_cases():
        errors = (f"{outcome(problem, expected, double):>16}" for double in (True, False))
        print(f"{name:16}{len(expected):4}{''.join(errors)}", flush=True)


if __name__ == "__main__":
    main()
