"""Sparse problems, against solvers that are told the structure. The peers need gtsam, pycolmap and pyceres."""

import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import splu

import jaxopt_lite as jl
from bench import sparse_problems as problems
from bench.sparse_peers import TOLERANCE, Outcome, with_ceres, with_gtsam, with_scipy, with_splu
from bench.sparse_problems import Case
from bench.timing import FIRST, OURS, Row, duration, in_new_process, peak_memory, race, timed

TOL = TOLERANCE**0.5  # ours is the root of the relative change in cost
AGREEMENT = 1e-4  # between final costs, relatively
PEERS = {"GTSAM": with_gtsam, "Ceres": with_ceres}


def ours(case: Case, tol: float | None = TOL) -> Outcome:
    result = jl.least_squares(case.fun, case.x0, case.args, fixed=case.fixed, tol=tol)
    assert result.success, result
    return Outcome(float(result.cost), int(result.nit))


def _once(call: Callable[[], Any]) -> tuple[float, Any]:
    answers: list[Any] = []
    return timed(lambda: answers.append(call())), answers[0]


def _agree(outcomes: dict[str, Outcome]) -> None:
    costs = [outcome.cost for outcome in outcomes.values()]
    assert np.ptp(costs) <= AGREEMENT * min(costs), outcomes


def _row(job: str, case: Case, peer: str) -> Row:
    outcomes: dict[str, Outcome] = {}

    def check(name: str, outcome: Outcome) -> None:
        outcomes[name] = outcome
        _agree(outcomes)

    seconds = race({OURS: partial(ours, case), peer: PEERS[peer](case)}, check)
    cost, steps, _ = outcomes[OURS]
    notes = [f"cost {cost:,.6g} in {steps} steps, to {peer}'s {outcomes[peer].iterations}"]
    time, outcome = [_once(partial(ours, case, None)) for _ in range(2)][-1]
    notes.append(f"{duration(time)} and {outcome.iterations} steps at our default tolerance")
    # SciPy is too slow to race, and may end far from the least cost.
    seconds["SciPy"], outcome = _once(with_scipy(case))
    notes.append(f"SciPy {'ends' if outcome.finished else 'is stopped'} at {outcome.cost:,.6g}")
    return Row(job, seconds, "; ".join(notes))


def _without_the_extra(make: Callable[[], Case]) -> float:
    sys.modules["cvxopt"] = None  # type: ignore[assignment]
    return _alone(make, OURS)[1]


def graphs() -> Iterator[Row]:
    for job, make in {
        "intel": partial(problems.plane_graph, "intel"),
        "M3500": partial(problems.plane_graph, "manhattan"),
        "sphere2500": partial(problems.space_graph, "sphere2500"),
    }.items():
        row, plain = _row(f"Pose graph, {job}", make(), "GTSAM"), in_new_process(_without_the_extra, make)
        yield row._replace(note=f"{row.note}; {duration(plain)} without the extra")


def bundles() -> Iterator[Row]:
    yield _row("Bundle adjustment, Ladybug", problems.bundle("Ladybug"), "Ceres")
    yield _row("Bundle adjustment, Trafalgar", problems.bundle("Trafalgar"), "Ceres")


def bratu() -> Iterator[Row]:
    case = problems.bratu(300)
    newton = with_splu(case)
    expected, steps = newton()

    def with_root() -> tuple[np.ndarray, int]:
        result = jl.root(case.fun, case.x0, case.args)
        assert result.success, result
        return np.asarray(result.x), int(result.nit)

    counts: dict[str, int] = {}

    def check(name: str, answer: tuple[np.ndarray, int]) -> None:
        root, counts[name] = answer
        np.testing.assert_allclose(root, expected, rtol=1e-6, err_msg=name)

    seconds = race({OURS: with_root, "a Newton loop over splu": newton}, check)
    yield Row("Bratu, 300 by 300", seconds, f"{counts[OURS]} steps, to the loop's {steps}")


def factor_size(case: Case) -> int:
    """About how many entries the Cholesky factor of JᵀJ has, under a minimum-degree ordering of its blocks."""
    first, second = case.args[:2]
    tables = [case.x0["cameras"], case.x0["points"]] if isinstance(case.x0, dict) else [case.x0]
    widths = np.concatenate([np.full(*table.shape) for table in tables])
    ends = first, second + len(widths) - len(tables[-1])
    links = scipy.sparse.csc_array((np.ones(len(first)), ends), (len(widths), len(widths)))
    links = links + links.T
    dominant = scipy.sparse.diags_array(links.sum(axis=0) + 1, format="csc") - links
    factor = splu(dominant.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    widths, lower = widths[np.argsort(factor.perm_c)], factor.L.tocoo()
    return int(widths[lower.row] @ widths[lower.col])


def _alone(make: Callable[[], Case], contender: str) -> tuple[float, float, int, Outcome]:
    """The seconds of a first call and of a warm one, the process's peak in bytes, and the answer."""
    case = make()
    solve = partial(ours, case) if contender == OURS else PEERS[contender](case)
    first, outcome = _once(solve)
    times = [timed(solve) for _ in range(3)]
    return first, statistics.median(times), peak_memory(), outcome


def growth() -> Iterator[Row]:
    families = [
        ("Ceres", {"Ladybug": partial(problems.bundle, "Ladybug")}),
        ("GTSAM", {f"{n:,} poses": partial(problems.generated_graph, n) for n in (3500, 35_000)}),
        (
            "Ceres",
            {f"{c} cameras and {100 * c:,} points": partial(problems.generated_bundle, c, 100 * c) for c in (30, 300)},
        ),
    ]
    for peer, sizes in families:
        smaller = None
        for job, make in sizes.items():
            first, warm, peak, outcome = in_new_process(_alone, make, OURS)
            _, peer_warm, _, peer_outcome = in_new_process(_alone, make, peer)
            _agree({OURS: outcome, peer: peer_outcome})
            note = f"{outcome.iterations} steps; the whole process peaks at {peak / 1e9:.2f} GB"
            measures = np.array([factor_size(make()), warm, peak])
            if smaller is not None:
                note += "; the factor grew {:.1f}×, the time {:.1f}× and the peak {:.1f}×".format(*measures / smaller)
            smaller = measures
            yield Row(f"In a new process, {job}", {OURS: warm, FIRST: first, peer: peer_warm}, note)
