"""The benchmarks of synthstudy: `nox -s bench -- synthstudy [CASE ...]`.

R's side runs if RSCRIPT is the path of an Rscript that has the package SimDesign.
"""

import os

from harness import Call, Case, at_three_sizes

LASSO = Call("lasso:ours")
LOOP = Call("lasso:scikit_learn", label="scikit-learn")
DISTANCE = Call("lasso:quality")


def beside_r(name, description, job, label):
    peer = Call("beside_r:in_r", {"job": job}, label) if "RSCRIPT" in os.environ else None
    ours, quality = Call(f"beside_r:{job}"), Call(f"beside_r:{job}_quality")
    return Case(name, description, None, ours, peer, quality)


CASES = [
    beside_r(
        "simdesign",
        "Student's and Welch's intervals in 12 cells of 2,000 replicates, with checkpoints and a "
        "summary. Both sides compute them by the same formulas, one replicate at a time.",
        "study",
        "SimDesign's runSimulation",
    ),
    beside_r(
        "simsolve",
        "The sizes at which a t-test has 80% power for three effects, each side at its default "
        "precision. Both compute the test by the same formulas, one replicate at a time.",
        "solve",
        "SimDesign's SimSolve",
    ),
    Case(
        "lasso",
        "Converged lasso, 21 penalties × 50 realisations, against scikit-learn in a loop at its "
        "default tolerance. Target: 50×, within 1e-6 of scikit-learn at `tol=1e-10`. At that "
        "tolerance scikit-learn itself leaves a few coefficients near 1e-5 at zero, so the "
        "distance at `tol=1e-14` and the violation of the optimality conditions stand too.",
        Call("lasso:worked"),
        LASSO,
        LOOP,
        DISTANCE,
    ),
    Case(
        "lasso-dense",
        "The lasso on 8 correlated Gaussian regressors with dense maps, 21 penalties × 10 sets.",
        Call("lasso:dense"),
        LASSO,
        LOOP,
        DISTANCE,
    ),
    *(
        Case(
            name,
            f"Percentile bootstrap of 21 means of {n:,} replicates, 2000 resamples, against one "
            f"vectorised SciPy call; {calls} calls each. Target: 2×, the same limits.",
            Call("resampling:data", {"n": n, "calls": calls}),
            Call("resampling:ours"),
            Call("resampling:scipy", label="SciPy"),
            Call("resampling:quality"),
        )
        for name, n, calls in [("bootstrap", 50, 50), ("bootstrap-large", 1000, 3)]
    ),
    *(
        Case(
            name,
            f"{n:,} trivial replicates with the store, against a bare loop that seeds a generator "
            "for each. Target: at most 1.5× its time (0.67×), with memory linear in the table.",
            None,
            Call("studies:trivial", {"n": n}),
            Call("studies:bare_loop", {"n": n}, label="bare loop"),
            Call("studies:quality"),
        )
        for name, n in [("overhead", 100_000), ("overhead-large", 1_000_000)]
    ),
    Case(
        "timeout",
        "20,000 trivial replicates with the store and `timeout=`, against the bare loop. Starting "
        "the process is timed. Target: under 1 ms a call, so 20 s.",
        None,
        Call("studies:with_timeout", {"n": 20_000}),
        Call("studies:bare_loop", {"n": 20_000}, label="bare loop"),
        Call("studies:quality"),
    ),
    Case(
        "resume",
        "Resuming a finished store of 100,000 rows, against computing them. Target: under 2 s.",
        None,
        Call("studies:resumed", {"n": 100_000}),
        Call("studies:bare_loop", {"n": 100_000}, label="bare loop"),
        Call("studies:quality"),
    ),
    Case(
        "power",
        "The size at which a t-test has 80% power, against the cheapest even grid that gives the "
        "same error by interpolation. Target: a fifth of its replicates.",
        None,
        Call("power:search"),
        Call("power:grid", label="grid"),
        Call("power:quality"),
    ),
    Case(
        "two-workers",
        "A study of about 20 s of pure Python, with the store, on two workers against one. "
        "Starting the workers is timed. Target: 1.8×.",
        None,
        Call("studies:cpu_bound", {"n_jobs": 2}),
        Call("studies:cpu_bound", {"n_jobs": 1}, label="one worker"),
        Call("studies:quality"),
    ),
    *at_three_sizes(
        "features:replicates",
        "Six cells and three methods of a few microseconds, one of which sometimes fails, with "
        "50, 2,000 and 20,000 replicates.",
    ),
    *at_three_sizes(
        "features:cells", "The same methods with 50 replicates, in 4, 100 and 1,000 cells."
    ),
    *at_three_sizes(
        "features:arrays",
        "Four cells, two methods and 200 replicates of an estimate with 5, 100 and 1,000 elements.",
    ),
    *at_three_sizes(
        "features:worked_study",
        "The worked study with 2, 10 and 100 replicates. The command's default is 50.",
    ),
]
