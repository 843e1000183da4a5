"""The peers on sparse problems. Each function prepares one, and returns the call to time.

GTSAM and Ceres are given the problem's own numbers, and must agree with its residuals on the cost at the start.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy.optimize
import scipy.sparse
from jax.flatten_util import ravel_pytree
from scipy.sparse.linalg import splu
from scipy.spatial.transform import Rotation

from bench.sparse_problems import Case

TOLERANCE = 1e-6  # on the relative change in cost
THREADS = 2
PATIENCE = 15  # seconds, for SciPy's least squares


class Outcome(NamedTuple):
    """Half the sum of squares at the end, and the steps that were tried."""

    cost: float
    iterations: int
    finished: bool = True


def with_gtsam(case: Case) -> Callable[[], Outcome]:
    """Gauss-Newton, which converges on all our graphs, and sooner than Levenberg-Marquardt.

    METIS and the other linear solvers are no quicker than the defaults. The ordering is found once, outside the timing.
    """
    import gtsam

    i, j, measured, weights = case.args
    information = weights.mT @ weights
    if case.x0.shape[1] == 3:
        between, hold = gtsam.BetweenFactorPose2, gtsam.NonlinearEqualityPose2
        poses, steps = ([gtsam.Pose2(*row) for row in rows] for rows in (case.x0, measured))
    else:
        between, hold = gtsam.BetweenFactorPose3, gtsam.NonlinearEqualityPose3
        poses, steps = (
            [gtsam.Pose3(gtsam.Rot3(Rotation.from_quat(row[3:]).as_matrix()), row[:3]) for row in rows]
            for rows in (case.x0, measured)
        )
        information = np.roll(information, 3, axis=(1, 2))  # GTSAM puts the rotation first

    graph, start = gtsam.NonlinearFactorGraph(), gtsam.Values()
    for key, pose in enumerate(poses):
        start.insert(key, pose)
    for a, b, step, matrix in zip(i, j, steps, information, strict=True):
        graph.add(between(a, b, step, gtsam.noiseModel.Gaussian.Information(matrix)))
    graph.add(hold(0, poses[0]))
    np.testing.assert_allclose(graph.error(start), case.cost(case.x0), rtol=1e-9)

    options = gtsam.GaussNewtonParams()
    options.setRelativeErrorTol(TOLERANCE)
    options.setOrdering(gtsam.Ordering.ColamdNonlinearFactorGraph(graph))

    def solve() -> Outcome:
        optimizer = gtsam.GaussNewtonOptimizer(graph, start, options)
        optimizer.optimize()
        return Outcome(optimizer.error(), optimizer.iterations())

    return solve


def with_ceres(case: Case) -> Callable[[], Outcome]:
    """Ceres on COLMAP's compiled residuals, whose radial camera is BAL's with the principal point held at zero.

    COLMAP keeps a pose and a lens in two blocks, so Ceres cannot use its code for cameras of one fixed size. A C++
    program with a single block of nine takes the same number of steps, in a half to three quarters of the time.
    """
    import pyceres
    import pycolmap
    from pycolmap.cost_functions import RigReprojErrorCost

    cameras, points, (camera, point, pixels) = case.x0["cameras"], case.x0["points"].copy(), case.args
    # BAL's cameras look along −z and COLMAP's along +z. Half a turn about x changes one into the other, and flips v.
    half_turn, model = Rotation.from_quat([1, 0, 0, 0]), pycolmap.CameraModelId.RADIAL
    turns, shifts = half_turn * Rotation.from_rotvec(cameras[:, :3]), half_turn.apply(cameras[:, 3:6])
    behind = np.isin(point, point[(turns[camera].apply(points[point]) + shifts[camera])[:, 2] < 0])

    scene, config, tracks = pycolmap.Reconstruction(), pycolmap.BundleAdjustmentConfig(), defaultdict(pycolmap.Track)
    for c, (focal, k1, k2) in enumerate(cameras[:, 6:]):
        seen = (camera == c) & ~behind
        scene.add_camera_with_trivial_rig(pycolmap.Camera(camera_id=c, model=model, params=[focal, 0, 0, k1, k2]))
        image = pycolmap.Image(keypoints=pixels[seen] * [1, -1], camera_id=c, image_id=c)
        scene.add_image_with_trivial_frame(image, pycolmap.Rigid3d(pycolmap.Rotation3d(turns[c].as_quat()), shifts[c]))
        config.add_image(c)
        for place, p in enumerate(point[seen]):
            tracks[p].add_element(c, place)
    places = [scene.point3D(scene.add_point3D(points[p], tracks[p])).xyz for p in sorted(tracks)]
    poses = [scene.frame(c).rig_from_world.params for c in range(len(cameras))]
    lenses = [scene.camera(c).params for c in range(len(cameras))]
    adjuster = pycolmap.create_default_ceres_bundle_adjuster(pycolmap.BundleAdjustmentOptions(), config, scene)

    # COLMAP ignores a point behind its cameras, and BAL does not. Ladybug has ten: cameras turned round see them.
    problem, backwards = adjuster.problem, pycolmap.Rigid3d(pycolmap.Rotation3d(half_turn.as_quat()), np.zeros(3))
    for c, p, pixel in zip(camera[behind], point[behind], pixels[behind], strict=True):
        problem.add_residual_block(RigReprojErrorCost(model, -pixel, backwards), None, [points[p], poses[c], lenses[c]])

    options = pyceres.SolverOptions()
    kinds = pyceres.LinearSolverType  # on Ladybug and Trafalgar, neither the other solvers nor LAPACK are quicker
    options.linear_solver_type = kinds.DENSE_SCHUR if len(cameras) <= 100 else kinds.SPARSE_SCHUR
    options.logging_type = pyceres.LoggingType.SILENT
    options.function_tolerance, options.num_threads, options.max_num_iterations = TOLERANCE, THREADS, 200
    # These are views of the memory in which Ceres works, so a few milliseconds of copying put it back at the start.
    starts = [(block, block.copy()) for block in (points, *places, *poses, *lenses)]
    initial_cost = case.cost(case.x0)

    def solve(owners: object = (scene, adjuster)) -> Outcome:  # the problem points into them, so they must live on
        for block, start in starts:
            block[:] = start
        summary = pyceres.SolverSummary()
        pyceres.solve(options, problem, summary)
        np.testing.assert_allclose(summary.initial_cost, initial_cost, rtol=1e-9)
        return Outcome(summary.final_cost, summary.num_linear_solves)

    return solve


def pattern(case: Case) -> scipy.sparse.csr_array:
    """Which unknowns each residual of a pose graph or a bundle adjustment reads, as SciPy's user must work out."""
    count, height = jax.eval_shape(case.fun, case.x0, *case.args).shape

    def reads(index: np.ndarray, table: np.ndarray) -> scipy.sparse.csr_array:
        chosen = scipy.sparse.csr_array((np.ones(count), (np.arange(count), index)), (count, len(table)))
        return scipy.sparse.kron(chosen, np.ones((height, table.shape[1])), "csr")

    first, second = case.args[:2]
    if isinstance(case.x0, dict):
        return scipy.sparse.hstack([reads(first, case.x0["cameras"]), reads(second, case.x0["points"])], "csr")
    return reads(first, case.x0) + reads(second, case.x0)


def with_scipy(case: Case, patience: float = PATIENCE) -> Callable[[], Outcome]:
    """`least_squares` on a compiled residual. It is stopped after the first step to end past `patience` seconds."""
    start, unravel = ravel_pytree(case.x0)
    free = np.arange(start.size) if case.fixed is None else np.flatnonzero(~ravel_pytree(case.fixed)[0])
    sparsity, args = pattern(case)[:, free], jax.device_put(case.args)
    x0 = np.asarray(start)[free]
    compiled = jax.jit(lambda x, args: case.fun(unravel(start.at[free].set(x)), *args).ravel())
    compiled(x0, args)

    def solve() -> Outcome:
        deadline = time.perf_counter() + patience

        def watch(x: np.ndarray) -> None:
            if time.perf_counter() > deadline:
                raise StopIteration  # SciPy 1.16 and later return the current point

        result = scipy.optimize.least_squares(
            lambda x: np.asarray(compiled(x, args)),
            x0,
            jac_sparsity=sparsity,
            x_scale="jac",
            ftol=TOLERANCE,
            callback=watch,
        )
        return Outcome(result.cost, result.nfev - 1, result.success)

    return solve


def with_splu(case: Case) -> Callable[[], tuple[np.ndarray, int]]:
    """Newton's method on Bratu's equation, with a Jacobian written by hand. The call gives the root and the steps."""
    side, (strength,) = len(case.x0), case.args
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    laplacian = scipy.sparse.kronsum(line, line, "csc")
    # The Jacobian is positive definite, so it needs no pivoting and takes an ordering for symmetric matrices.
    options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    options |= {"panel_size": 4, "relax": 1}  # these save a quarter of the time at 300 by 300

    def solve() -> tuple[np.ndarray, int]:
        u = case.x0.ravel()
        for steps in range(20):
            source = strength / (side + 1) ** 2 * np.exp(u)
            residuals = laplacian @ u - source
            if np.linalg.norm(residuals) < 1e-8 * np.linalg.norm(source):
                return u.reshape(side, side), steps
            jacobian = laplacian - scipy.sparse.diags_array(source, format="csc")
            u = u - splu(jacobian, **options).solve(residuals)
        raise RuntimeError("Newton's loop did not converge.")

    return solve
