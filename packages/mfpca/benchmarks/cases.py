"""The mfpca benchmarks: `nox -s bench -- mfpca [CASE ...]`.

R's side runs if RSCRIPT is the path of an Rscript that has the packages refund and lme4.
"""

import os

from harness import Call, Case, Peer, at_three_sizes

PEER = "eyetrajectoriespy 1.2.0"
CANDIDATES = {"bandwidths": [0.1, 0.15, 0.2, 0.3, 0.4]}
CHECKSUM, RECOVERY = Call("problems:checksum"), Call("problems:recovery")
LOSS = Call("problems:held_out_loss")
SMOOTHER = Call("ours:fit", {"bandwidth": 0.15}, label="smoother, h = 0.15")
ASYNCHRONOUS = {"n_times": [20, 34], "n_channels": 6, "rank": 8, "asynchronous": True}


def default_fit(name, description, design, baseline=None, rounds=1):
    data = Call("problems:simulated", design)
    return Case(name, description, data, Call("ours:fit"), baseline, RECOVERY, rounds=rounds)


def beside_r(name, description, data, ours, method, quality=None):
    label = {"lme4": "lme4 with splines", "levels": "refund's mfpca.face"}
    peer = Call("beside_r:in_r", {"method": method}, label.get(method, "refund's fpca.face"))
    baseline = peer if "RSCRIPT" in os.environ else None
    needs = None if method == "matrix" else "mfpca"
    return Case(name, description, data, Call(f"beside_r:{ours}"), baseline, quality, needs=needs)


CASES = [
    *(
        beside_r(
            f"real-{name.replace('_', '-')}",
            f"Default fits on the three folds of {name}. The best of fdapace, face, refund and "
            f"lme4 has an RMSE of {best}. Targets: within 2% of that, and coverage of 93-97%.",
            Call("beside_r:write_folds", {"name": name}),
            "fit_folds",
            method,
            Call("beside_r:held_out"),
        )
        for name, method, best in [
            ("cd4", "lme4", "0.405 / 0.495"),
            ("pbc_bili", "lme4", "0.402 / 0.610"),
            ("pbc_protime", "lme4", "1.10 / 1.55"),
            ("growth_sparse", "lme4", "3.30 / 5.07"),
            ("chicks", "lme4", "6.83 / 34.2"),
            ("dti", "face", "0.0132 / 0.0602"),
            ("growth", "face", "0.785 / 4.11"),
        ]
    ),
    beside_r(
        "dense",
        "6000 curves of 700 times, from a matrix. Target: 1×, aiming at 2×.",
        Call("beside_r:write_matrix"),
        "fit_matrix",
        "matrix",
    ),
    beside_r(
        "real-two-levels",
        "382 tract profiles of 142 people, at two levels.",
        Call("beside_r:write_visits"),
        "fit_visits",
        "levels",
    ),
    Case(
        "smoother",
        "The smoother and scores for 1000 curves of 20 times on 51 nodes, h = 0.15. Target: 150×.",
        Call("problems:planar", {"n_curves": 1000, "n_times": 20}),
        Call("ours:smoother", {"bandwidth": 0.15}),
        Peer("peer:smoother", {"bandwidth": 0.15}, label=PEER),
        CHECKSUM,
        rounds=1,
    ),
    Case(
        "selection",
        "48 curves of 10-14 times, 5 × 5 bandwidths, 5 folds, 51 nodes. Target: 200×.",
        Call("problems:planar", {"n_curves": 48, "n_times": [10, 14]}),
        Call("ours:selection", CANDIDATES),
        Peer("peer:selection", CANDIDATES, label=PEER),
        CHECKSUM,
        rounds=1,
    ),
    *(
        Case(
            f"scenario-{name}",
            f"Default fits on the three folds of reference scenario {name.upper()}. The best "
            f"smoother has a loss of {smoother}, the true model {truth}. Target: at most −0.85.",
            Call("problems:scenario", {"name": name}),
            Call("ours:cross_validate"),
            quality=LOSS,
            rounds=1,
        )
        for name, smoother, truth in [("a", "2.37", "−1.03"), ("b", "0.19", "−1.06")]
    ),
    default_fit(
        "recovery",
        "200 curves of 8-12 times, rank 2, and 95% bands on 100 more. Targets: half the smoother's "
        "covariance error, and pointwise coverage of 93-97%.",
        {"n_curves": 200, "n_times": [8, 12]},
        SMOOTHER,
        rounds=10,
    ),
    default_fit(
        "recovery-full-rank",
        "The same with 40 components of variance 0.8 / k² and Student t₅ scores. Target: no worse "
        "than the smoother.",
        {"n_curves": 200, "n_times": [8, 12], "rank": 40, "degrees_of_freedom": 5},
        SMOOTHER,
        rounds=10,
    ),
    default_fit(
        "recovery-warped",
        "Rank 2, with each curve on a warped time. Target: simultaneous coverage of 92%.",
        {"n_curves": 200, "n_times": [8, 12], "warp": 0.2},
        rounds=10,
    ),
    Case(
        "real-pbc",
        "Default fits on five folds of 312 PBC patients: ln(bilirubin) and albumin over ten years. "
        "The best smoother has a loss of 0.760. Target: at most 0.725.",
        Call("problems:pbc"),
        Call("ours:cross_validate"),
        quality=LOSS,
        rounds=1,
        needs="mfpca",
    ),
    default_fit(
        "large",
        "15,000 curves with 405,000 observations of 6 asynchronous channels, rank 8. Target: about "
        "a minute, and under 2 GB.",
        ASYNCHRONOUS | {"n_curves": 15000},
    ),
    default_fit(
        "large-third",
        "A third of those curves. Target: time that grows no faster than the observations.",
        ASYNCHRONOUS | {"n_curves": 5000},
    ),
    default_fit(
        "large-full-rank",
        "15,000 such curves with 40 components.",
        ASYNCHRONOUS | {"n_curves": 15000, "rank": 40},
    ),
    default_fit(
        "long",
        "20 curves of 3000 times, rank 2. Target: about a minute, and under 2 GB.",
        {"n_curves": 20, "n_times": 3000},
    ),
    *at_three_sizes(
        "features:visits",
        "Clinic visits: 30, 300 and 3000 subjects with 3-12 visits and 3 channels.",
    ),
    *at_three_sizes(
        "features:gaze",
        "Gaze: 8, 20 and 20 subjects with 10 trials each, of about 10, 30 and 300 planar samples.",
    ),
    *at_three_sizes(
        "features:smoother", "The smoother: 24, 100 and 1000 curves of 6-16 times and 2 channels."
    ),
    *at_three_sizes(
        "features:panel",
        "A laboratory panel: 150 subjects with 3-12 visits, and 1, 2 and 20 channels.",
    ),
]
