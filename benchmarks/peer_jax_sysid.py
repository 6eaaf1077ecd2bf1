"""Fit one record with jax-sysid, which pins an old JAX and so runs in an environment of its own.

It reads a JSON object with `inputs`, `outputs` and `order`, and ends its output with a JSON line.
"""

import json
import sys
import time

import numpy as np
from jax_sysid.models import LinearModel

task = json.load(sys.stdin)
u, y = np.array(task["inputs"]), np.array(task["outputs"])
u_scale, y_scale = u.std(axis=0), y.std(axis=0)
seconds = []
for _ in range(3):
    np.random.seed(0)
    model = LinearModel(task["order"], y.shape[1], u.shape[1], feedthrough=True)
    model.loss(rho_x0=1e-3, rho_th=1e-3)
    model.optimization(lbfgs_epochs=1000, iprint=-1)
    start = time.perf_counter()
    model.fit(y / y_scale, u / u_scale)
    seconds.append(time.perf_counter() - start)
A, B, C, D = map(np.array, model.ssdata())
matrices = A, B / u_scale, y_scale[:, None] * C, y_scale[:, None] * D / u_scale
print(json.dumps({"matrices": [x.tolist() for x in matrices], "seconds": min(seconds[1:])}))
