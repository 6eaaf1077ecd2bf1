"""SIPPY and jax-sysid, in a child process, since jax-sysid pins an old JAX.

`JAXCTRL_SYSID_PYTHON` names a Python that has had `pip install jax-sysid sippy_unipi`.
"""

import functools
import os
import pickle
import subprocess
import sys

import numpy as np

PYTHON = os.environ.get("JAXCTRL_SYSID_PYTHON")


def sippy(u, y, order):
    from sippy_unipi import system_identification

    model = system_identification(y.T, u.T, "N4SID", SS_fixed_order=order, SS_D_required=True)
    return model.A, model.B, model.C, model.D


def jax_sysid(u, y, order):
    from jax_sysid.models import LinearModel

    np.random.seed(0)
    model = LinearModel(order, y.shape[1], u.shape[1], feedthrough=True)
    model.loss(rho_x0=1e-3, rho_th=1e-3)
    model.optimization(lbfgs_epochs=1000, iprint=-1)
    model.fit(y, u)
    return model.ssdata()


METHODS = {"SIPPY": sippy, "jax-sysid": jax_sysid}


@functools.cache
def child():
    """It ends when this process does, and closes its input."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([PYTHON, "-P", __file__], **pipes)


def fit(method, u, y, order):
    """A, B, C and D in the data's units, from one of `METHODS` on the data in standard units."""
    u_scale, y_scale = u.std(axis=0), y.std(axis=0)[:, None]
    pickle.dump((method, np.float64(u / u_scale), np.float64(y / y_scale.T), order), child().stdin)
    child().stdin.flush()
    A, B, C, D = pickle.load(child().stdout)
    return A, B / u_scale, y_scale * C, y_scale * D / u_scale


def serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the peers print their progress
    while sys.stdin.buffer.peek():
        method, *problem = pickle.load(sys.stdin.buffer)
        pickle.dump([np.array(matrix) for matrix in METHODS[method](*problem)], answers)
        answers.flush()


if __name__ == "__main__":
    serve()
