"""The kernels benchmarks: `nox -s bench -- kernels [CASE ...]`."""

from harness import Call, Case, Peer, at_three_sizes

MSRM = "multimodalsrm 0.2.0"
REALISTIC = Call("problems:streams", {"size": "realistic"})
QUALITY = Call("problems:fit_quality")


def regularised(name, family, description, rounds=3):
    options = {"family": family}
    ours, peer = Call("ours:regularised", options), Peer("peer:regularised", options, MSRM)
    return Case(name, description, REALISTIC, ours, peer, QUALITY, rounds)


CASES = [
    regularised(
        "gaussian",
        "gaussian",
        "Regularised model: 4 participants, 300 s, 3 factors, 2 features at 10 Hz and 50 at 0.5 Hz "
        'behind Gaussian(1.5, 4); `edges="drop"`. Our responses have the latent integrated out, so '
        "our objective is a little above the peer's, which it minimises over them. Target: 10×.",
    ),
    regularised("gamma", "gamma", "The same, fitting a Gamma's scale and lag. Target: 50×.", 1),
    regularised(
        "far-lag", "far", "The same, with the lag started at −4 within ±8. Target: 4 ± 0.1 s.", 1
    ),
    Case(
        "gp-small",
        "Posterior mode: 2 participants, 120 s, 1 factor, 2 features at 2 Hz and 5 at 0.5 Hz. Our "
        "time includes standard errors and latents. Target: 25×, and the same objective to 0.01.",
        Call("problems:streams", {"size": "small"}),
        Call("ours:gp"),
        Peer("peer:gp", label=MSRM),
        QUALITY,
        rounds=1,
    ),
    Case(
        "gp-long",
        "The posterior mode of the first problem over 3000 s, against its first 300 s. The peer "
        "refuses both by default. Target: at most 12 times the time (0.083×) and the memory.",
        Call("problems:streams", {"size": "realistic", "duration": 3000}),
        Call("ours:gp"),
        Call("ours:gp", {"until": 300}, "300 s"),
        QUALITY,
    ),
    *(
        Case(
            f"gp-coverage-{name}",
            f"Default fits of 400 draws of the small problem, with {name} noise. Targets: 93-97% "
            "coverage of lag and width, and a mean width within 5% of 1.5.",
            None,
            Call("latent:calibration", {"replicates": 400, "autocorrelation": autocorrelation}),
            quality=QUALITY,
            rounds=1,
        )
        for name, autocorrelation in (("white", 0), ("autoregressive", 0.6))
    ),
    *(
        Case(
            f"gp-factors-{in_data}",
            f"Ten factors for 4 people × 3 runs × 2000 voxels that hold {in_data}, against five "
            "for data that hold five. Target: under 10 times the time (0.1×).",
            None,
            Call("latent:many_factors", {"n_factors": 10, "in_data": in_data}),
            Call("latent:many_factors", {"n_factors": 5, "in_data": 5}, "5 factors"),
            QUALITY,
            rounds=1,
        )
        for in_data in (5, 10)
    ),
    Case(
        "across",
        "Predicting each of 80 people from the others, against each of 8. Target: at most 12 "
        "times the time (0.083×).",
        None,
        Call("latent:across", {"n_participants": 80}),
        Call("latent:across", {"n_participants": 8}, "8 people"),
        QUALITY,
        rounds=1,
    ),
    Case(
        "event-coverage",
        "95% intervals for the lag from `fit_response`, on 400 recordings of 600 samples with 50 "
        "events and AR(2) noise. Target: 92-98%.",
        None,
        Call("ours:event_coverage", {"replicates": 400}),
        quality=QUALITY,
        rounds=1,
    ),
    Case(
        "regressor",
        "100 regressors of 1000 events of 50 ms in 2000 scans, against quadrature of the canonical "
        "double gamma. Target: no slower, and exact to 1e-9.",
        Call("problems:events"),
        Call("ours:regressor"),
        Peer("peer:regressor", label="nilearn"),
        Call("problems:regressor_quality"),
    ),
    *(
        Case(
            name,
            "`fit_response_maps` of a double gamma, without bounds: 50,000 voxels × 240 volumes, "
            f"two conditions, AR(1) noise of 0.1 to 0.6, and a fifth without a response. {target}",
            Call("known:voxels", {"width": width}),
            Call("known:maps", {"width": width}),
            Peer("known:nilearn_fir", label="nilearn, AR(1) FIR"),
            Call("known:map_quality"),
        )
        for name, width, target in [
            ("lag-maps", False, "The lag. Target: 2×, and 93-97% coverage."),
            ("width-maps", True, "Lag and width. Target: no slower, and 93-97% coverage."),
        ]
    ),
    Case(
        "map-agreement",
        "Lags of 200 responding voxels of that problem, from maps and from `fit_response`. Target: "
        "within 0.1 standard errors.",
        None,
        Call("known:agreement", {"count": 200}),
        quality=QUALITY,
        rounds=1,
    ),
    Case(
        "free-form",
        "`FreeForm(-0.1, 0.4)` for a speech-like drive: 64 channels × 20 minutes at 128 Hz. The "
        "peer tries 7 penalties in 5 folds. Target: 5×, with held-out r no lower.",
        Call("known:listening"),
        Call("known:free_form"),
        Peer("known:mtrf", label="mTRFpy"),
        Call("known:prediction_quality"),
        rounds=1,
    ),
    Case(
        "profile-coverage",
        "95% intervals from `fit_response(series, Response(Gaussian()))`, on 400 recordings of 300 "
        "samples under white noise and 400 under AR(1) noise. Target: 93-97%.",
        None,
        Call("known:coverage", {"replicates": 400}),
        quality=QUALITY,
        rounds=1,
    ),
    Case(
        "trial-coverage",
        "95% intervals of a lag and a contrast, where the sizes of trials have an SD of half their "
        "mean: 200 recordings each of slow and fast event-related BOLD, and of skin conductance.",
        None,
        Call("known:varying_trials", {"replicates": 200}),
        quality=QUALITY,
        rounds=1,
    ),
    *at_three_sizes(
        "features:bold",
        "Twelve regions of 240, 1,200 and 12,000 scans, with an event of one of three kinds to "
        "every eight scans. Runs have 240 scans.",
    ),
    *at_three_sizes(
        "features:images",
        "An image of 4,000, 20,000 and 200,000 voxels × 300 volumes, with 60 events of three "
        "kinds. A fifth of the voxels respond.",
    ),
    *at_three_sizes(
        "features:physiology",
        "One channel at 100 Hz for 2, 10 and 100 minutes, with an event about every 15 s. "
        "Responses vary in size, and the noise is slow.",
    ),
    *at_three_sizes(
        "features:regularised",
        "2, 8 and 80 subjects with two runs of 180 s: three latents, seen in 3 ratings at 4 Hz "
        "and in 30 regions every 1.5 s.",
    ),
    *at_three_sizes(
        "features:gaussian_process", "Four such subjects with one run of 48, 240 and 2,400 s."
    ),
]
