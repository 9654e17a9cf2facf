"""eyetrajectoriespy's side of the benchmarks and cross-checks."""

import numpy as np
from eyetrajectoriespy import IrregularTrajectorySet, fit_sparse_mfpca
from eyetrajectoriespy.sparse_multivariate_bandwidth_selection import (
    select_sparse_mfpca_bandwidths,
)


def trajectories(times, values, offsets):
    return IrregularTrajectorySet(
        tuple(np.split(times, offsets[1:-1])),
        tuple(np.split(values, offsets[1:-1])),
        tuple(f"c{i:05}" for i in range(len(offsets) - 1)),
        ("x", "y"),
    )


def settings(grid, error):
    return {
        "evaluation_grid": grid,
        "measurement_error": "fixed_matrix",
        "measurement_error_covariance": error,
        "analysis_support_action": "restrict",
        "psd_action": "project",
    }


def smoother(stopwatch, times, values, offsets, grid, error, bandwidth):
    curves = trajectories(times, values, offsets)
    with stopwatch:
        fit = fit_sparse_mfpca(
            curves,
            n_components=2,
            mean_bandwidth=bandwidth,
            covariance_bandwidth=bandwidth,
            **settings(grid, error),
        )
    return {"numbers": np.concatenate([fit.eigenvalues, np.ravel(fit.scores)])}


def selection(stopwatch, times, values, offsets, grid, error, bandwidths):
    curves = trajectories(times, values, offsets)
    with stopwatch:
        found = select_sparse_mfpca_bandwidths(
            curves,
            mean_bandwidths=bandwidths,
            covariance_bandwidths=bandwidths,
            **settings(grid, error),
        )
    return {"numbers": found.candidate_summary["mean_loss"].to_numpy()}
