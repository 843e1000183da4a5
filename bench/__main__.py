"""Print the benchmark table. Name some groups to run only those."""

import argparse
import os
import platform
from importlib.metadata import version

import jax

from bench import (
    batches,
    constrained,
    curves,
    laboratory,
    lasso,
    numpy_models,
    regression,
    solvers,
    sparse,
    starts,
    sweep,
    waits,
)
from bench.timing import HEADER

GROUPS = {
    "small": curves.small,
    "large": curves.large,
    "first-call": curves.first_call,
    "waits": waits.waits,
    "search": starts.speed,
    "memory": curves.memory,
    "bounded": regression.bounded,
    "regression": regression.regression,
    "lbfgs": solvers.lbfgs,
    "adam": solvers.adam,
    "matrix-free": solvers.matrix_free,
    "graphs": sparse.graphs,
    "bundles": sparse.bundles,
    "bratu": sparse.bratu,
    "sparse-growth": sparse.growth,
    "groups": laboratory.groups,
    "global": laboratory.global_fits,
    "intervals": laboratory.intervals,
    "errors-in-x": laboratory.errors_in_x,
    "numpy": numpy_models.numpy_models,
    "constrained": constrained.constrained,
    "lasso": lasso.lasso,
    "fits": batches.fits,
    "straggler": batches.straggler,
    "roots": batches.roots,
    "spots": batches.spots,
    "million": batches.million,
    "points": sweep.points,
    "parameters": sweep.parameters,
    "options": sweep.options,
    "transformed": sweep.transformed,
    "counts": sweep.counts,
    "tables": sweep.tables,
    "methods": sweep.methods,
    "equations": sweep.equations,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=", ".join(GROUPS))
    chosen = [GROUPS[name] for name in parser.parse_args().groups or GROUPS]
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "numpy", "scipy", "optax", "optimistix"))
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, Python {platform.python_version()}, {packages}\n")
    print(HEADER)
    for group in chosen:
        for row in group():
            print(row.markdown(), flush=True)
        jax.clear_caches()
