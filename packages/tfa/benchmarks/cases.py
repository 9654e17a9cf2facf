"""The TFA benchmarks: `nox -s bench -- tfa [CASE ...]`."""

from harness import Call, Case, Peer, at_three_sizes

RAW = {"standardize": False}
PLANTED = Call("problems:planted")
QUALITY = Call("problems:quality")
QUALITY_STANDARDIZED = Call("problems:quality", {"standardized": True})
PLAIN = Call("ours:fit", RAW)
BRAINIAK = Peer("peer:fit", label="BrainIAK 0.12")

LARGE = Call(
    "problems:planted", {"resolution": 2, "n_samples": 1200, "n_factors": 100, "dtype": "float32"}
)
PRODUCT = Call("ours:one_product", label="one `X @ F.T`")

TARGETS = [
    Case(
        "planted",
        "MNI152 mask at 4 mm (29,398 voxels), 168 samples, 50 Gaussians at least 20 mm apart with "
        "widths of 150-450 mm², noise SD 0.5, `standardize=False`. BrainIAK subsamples 5000 × 16, "
        "here and below; we use all the data. Target: 20× and under 400 MB.",
        PLANTED,
        PLAIN,
        BRAINIAK,
        QUALITY,
    ),
    Case(
        "planted-seeds",
        "The same problem on ten seeds. Target: every centre within 2 mm.",
        PLANTED,
        PLAIN,
        quality=QUALITY,
        rounds=10,
    ),
    Case(
        "real-wager",
        "30 contrast maps of Wager et al. (2008) in the MNI152 mask (34,711 voxels), z-scored, "
        "50 factors. Target: 10× and R² ≥ 0.646.",
        Call(
            "problems:recorded",
            {"path": "fmri/wager2008/contrasts.nii.gz", "n_factors": 50, "mni_mask": True},
        ),
        Call("ours:fit"),
        BRAINIAK,
        QUALITY,
        rounds=1,  # BrainIAK takes minutes
        needs="fmri/wager2008",
    ),
    Case(
        "real-pyhrf",
        "PyHRF's example run (6443 voxels, 128 samples), z-scored, 20 factors. "
        "Target: 10× and R² ≥ 0.175.",
        Call("problems:recorded", {"path": "fmri/pyhrf/bold.nii.gz", "n_factors": 20}),
        Call("ours:fit"),
        BRAINIAK,
        QUALITY,
        needs="fmri/pyhrf",
    ),
    Case(
        "large",
        "MNI152 mask at 2 mm (235,375 voxels), 1200 samples in float32 (1130 MB), 100 factors, "
        "default settings. Target: the time of 200 products (0.005×) and 2.5 × the data (2825 MB).",
        LARGE,
        Call("ours:fit"),
        PRODUCT,
        QUALITY_STANDARDIZED,
        rounds=1,
    ),
    Case(
        "large-raw",
        "The same with `standardize=False`, under which the planted Gaussians are the model.",
        LARGE,
        PLAIN,
        PRODUCT,
        QUALITY,
        rounds=1,
    ),
]

VARIANTS = [
    Case(
        f"variant-{value}" if key != "components_per_factor" else f"variant-mixture{value}",
        f"The planted problem with `{key}={value!r}`. Target: within 10 plain fits (0.1×).",
        PLANTED,
        Call("ours:fit", RAW | {key: value}),
        Call("ours:fit", RAW, label="plain fit"),
        QUALITY,
    )
    for key, values in {
        "kernel": ["laplace", "mexican_hat"],
        "components_per_factor": [2, 3],
        "loss": ["soft_l1", "huber", "cauchy"],
    }.items()
    for value in values
] + [
    Case(
        "variant-irregular",
        "The planted problem with every location moved off the grid by up to 2 mm an axis. "
        "Target: within 10 plain fits (0.1×).",
        Call("problems:planted", {"jitter": True}),
        PLAIN,
        Call("ours:fit_on_grid", RAW, label="plain fit"),
        QUALITY,
    )
]

HELP = Case(
    "interface-help",
    "`neurobasis --help`, from start to exit. Target: 0.2 s.",
    None,
    Call("commands:command", {"arguments": ["--help"]}),
)

HAXBY = Call("analysis_runs:haxby")
FIGURES = Call("analysis_runs:figures")

ANALYSES = [
    Case(
        "haxby-held-out",
        "Haxby's slice (530 voxels), each run detrended and z-scored, 30 factors: runs 1-6 against "
        "7-12 and back, 16 mm checkerboard, ridge weights. Target: fitted ≥ 0.075.",
        HAXBY,
        Call("analysis_runs:held_out"),
        quality=FIGURES,
        needs="fmri/haxby",
    ),
    Case(
        "haxby-held-out-splits",
        "The same with the runs halved at random in each round.",
        HAXBY,
        Call("analysis_runs:held_out", {"shuffle": True}),
        quality=FIGURES,
        rounds=10,
        needs="fmri/haxby",
    ),
    Case(
        "haxby-decoding",
        "Eight categories from the weights of 30 factors, by shrinkage LDA. Factors and classifier "
        "are fitted anew for each held-out run. Target: 0.45 per volume; chance is 0.125.",
        HAXBY,
        Call("analysis_runs:decode_categories"),
        quality=Call("analysis_runs:accuracy"),
        rounds=1,
        needs="fmri/haxby",
    ),
]

RECORDINGS = {
    "haxby": ("Haxby's slice, 30 factors", "fmri/haxby"),
    "pyhrf": ("PyHRF's run, 20 factors", "fmri/pyhrf"),
    "rest": ("Rest on the left hemisphere's sphere, 25 factors", "fmri/surface"),
}
RIVALS = {
    "radial": (
        Call("shapes:fit", {"shape": "radial"}, label="radial fit"),
        "0.85 of PCA's R², 90 % of each map's energy in its footprint, and 3 radial fits (0.33×)",
    ),
    "dictlearning": (
        Call(
            "shapes:decompose",
            {"method": "DictLearning", "alpha": 1},
            label="nilearn's DictLearning",
        ),
        "its R² and stability, at 10×. Its `alpha` is 1, as the default leaves no map of PyHRF's",
    ),
    "canica": (
        Call("shapes:decompose", {"method": "CanICA"}, label="nilearn's CanICA"),
        "its R² and stability",
    ),
}
ANALYSES += [
    Case(
        f"free-{name}-{rival}",
        f"{what}, `shape='free'`: each half is scored by the other's maps. Target: {target}.",
        Call("shapes:recording", {"name": name}),
        Call("shapes:fit", {"shape": "free"}),
        call,
        Call("shapes:quality"),
        rounds=3 if rival == "radial" else 1,
        needs=folder,
    )
    for name, (what, folder) in RECORDINGS.items()
    for rival, (call, target) in RIVALS.items()
]
ANALYSES += [
    Case(
        f"edges-{name}",
        f"{what}; noise has 2000 samples. Target: an agreement of 0.6, no edge beyond 0.15 from "
        "white noise, and none below −0.15 from smooth noise.",
        Call("shapes:recording", {"name": name}),
        Call("shapes:edges"),
        quality=FIGURES,
        rounds=1,
        needs=folder,
    )
    for name, (what, folder) in RECORDINGS.items()
]
ANALYSES += [
    Case(
        f"zscore-{name}",
        f"{what}. The noise at the factors' peaks, and a fit to voxels scaled by residuals.",
        Call("shapes:recording", {"name": name}),
        Call("scaling:recorded"),
        quality=FIGURES,
        rounds=1,
        needs=folder,
    )
    for name, (what, folder) in RECORDINGS.items()
] + [
    Case(f"zscore-{name}", what, None, Call(f"scaling:{name}"), quality=FIGURES, rounds=1)
    for name, what in {
        "widths": "Eight sources in a brain at 4 mm, in white noise; five simulations a level.",
        "pair": "Two sources 3 voxels apart, in smooth noise; six simulations a level.",
    }.items()
]

STUDY_QUALITY = Call("studies:quality")
TWELVE = Call("studies:simulated", {"brain": True, "n_subjects": 12, "n_factors": 50})

HIERARCHY = [
    Case(
        "htfa-grid",
        "5 subjects on a 20³ grid, 100 samples, 10 factors, `standardize=False`. Target: 100×, and "
        "the template within 0.1 voxel of the subjects' mean true centres.",
        Call("studies:simulated"),
        Call("groups:fit", RAW),
        Peer("peer:fit_group", label="BrainIAK 0.12"),
        STUDY_QUALITY,
        rounds=1,
        timeout_ratio=100,
    ),
    Case(
        "htfa-grid-seeds",
        "The same problem on ten seeds.",
        Call("studies:simulated"),
        Call("groups:fit", RAW),
        quality=STUDY_QUALITY,
        rounds=10,
    ),
    Case(
        "htfa-brain",
        "12 subjects in the MNI152 mask at 4 mm, 168 samples, 50 factors, default settings. "
        "Target: the time of 3 × the single fits (0.33×).",
        TWELVE,
        Call("groups:fit"),
        Call("groups:fit_apart", label="12 single fits"),
        STUDY_QUALITY,
    ),
    Case(
        "htfa-workers",
        "The same with two workers, which are already running. Target, on one thread each: 1.7×.",
        TWELVE,
        Call("groups:fit", {"n_jobs": 2}),
        Call("groups:fit", label="one worker"),
        STUDY_QUALITY,
    ),
    Case(
        "htfa-permutations",
        "1000 permutations of 20 subjects with 30 factors at 4 mm. Target: the time of one fit.",
        Call("studies:simulated", {"brain": True, "n_subjects": 20, "n_factors": 30}),
        Call("groups:permute"),
        Call("groups:fit", label="one HTFA fit"),
        rounds=1,
    ),
    Case(
        "htfa-memory",
        "100 subjects from `.nii.gz` files (4 mm, 60 samples, 20 factors) on two workers. "
        "Target: 1.5 × the peak memory of 10.",
        Call("studies:on_disk", {"n_subjects": 100}),
        Call("groups:fit_files", {"count": 100, "n_jobs": 2}),
        Call("groups:fit_files", {"count": 10, "n_jobs": 2}, label="10 subjects"),
        STUDY_QUALITY,
        rounds=1,
    ),
    Case(
        "htfa-wager",
        "The 30 subjects of Wager et al. (2008), one contrast map each, 50 factors.",
        None,
        Call("groups:fit_wager"),
        quality=STUDY_QUALITY,
        rounds=1,
        needs="fmri/wager2008",
    ),
]
HIERARCHY += [
    Case(
        "htfa-null-sessions",
        "100 studies of two like sessions of 8 people, with default settings. Target: a "
        "family-wise error of 5 %.",
        None,
        Call("groups:calibrate_sessions", {"n_studies": 100}),
        quality=STUDY_QUALITY,
        rounds=1,
    ),
    Case(
        "htfa-null-real",
        "500 made-up designs on one fit to the halves of Haxby's 12 runs: arms of 4 and 8 runs "
        "that differ in age, and paired sessions. Target: a family-wise error of 5 %.",
        None,
        Call("groups:calibrate_recorded", {"n_studies": 500}),
        quality=STUDY_QUALITY,
        rounds=1,
        needs="fmri/haxby",
    ),
]
HIERARCHY += [
    Case(
        f"htfa-{name}",
        f"{n_studies} studies of 5 + 5 subjects (centres with SD 0.5) in smooth noise, with "
        f"`prior_strength={strength!r}`. {what}",
        None,
        Call(
            "groups:calibrate", {"n_studies": n_studies, "shift": shift, "prior_strength": strength}
        ),
        quality=STUDY_QUALITY,
        rounds=1,
    )
    for name, n_studies, shift, strength, what in [
        ("null", 200, 0.0, "auto", "The groups are alike. Target: a family-wise error of 5 %."),
        ("power", 50, 1.5, "auto", "One group has one of the 3 factors moved by 1.5."),
    ]
] + [
    Case(
        f"htfa-helps-{name}",
        f"10 subjects with smooth noise and a shared time course; {options}. Target: subjects' "
        "fits match or beat both the template alone and separate fits.",
        None,
        Call("groups:compare", options),
        quality=STUDY_QUALITY,
        rounds=5,
    )
    for name, options in {
        "small": {"center_sd": 0.1},
        "medium": {"center_sd": 0.4},
        "large": {"center_sd": 1.2},
        "maps": {"center_sd": 1.0, "n_samples": 1, "noise": 0.2},
    }.items()
]

CROWD = {"n_samples": 300, "n_sources": 800, "n_factors": 700}

SCALE = [
    Case(
        "twins",
        "PyHRF's run with 20 factors. Target: no cosine above 0.7, and R² ≥ 0.175 (2 % below the "
        "fit with twins).",
        Call("problems:recorded", {"path": "fmri/pyhrf/bold.nii.gz", "n_factors": 20}),
        Call("ours:fit"),
        quality=Call("problems:overlap"),
        needs="fmri/pyhrf",
    ),
    Case(
        "cortex",
        "Rest on fsaverage5 (18,715 vertices, 240 samples), 50 factors, against planted data in as "
        "many voxels of the MNI152 mask. Target: within 2× the volume's time (0.5×).",
        Call("problems:cortex"),
        Call("ours:fit_cortex"),
        Call("ours:fit", label="a volume"),
        needs="fmri/surface",
    ),
    Case(
        "many-factors",
        "800 sources at 4 mm, 300 samples, 700 factors. Target: 15 × the time of 70 (0.067×).",
        Call("studies:crowd", CROWD),
        Call("ours:fit"),
        Call("ours:fit_a_tenth", label="70 factors"),
        QUALITY_STANDARDIZED,
        rounds=1,
    ),
    Case(
        "htfa-many-factors",
        "Four such subjects. Target: the time of 3 × the single fits (0.33×).",
        Call("studies:crowd", CROWD | {"n_subjects": 4}),
        Call("groups:fit"),
        Call("groups:fit_apart", label="4 single fits"),
        STUDY_QUALITY,
        rounds=1,
    ),
    Case(
        "htfa-small",
        "5 subjects on a 20³ grid, 100 samples, 10 factors. Target: 3 × the single fits (0.33×).",
        Call("studies:simulated"),
        Call("groups:fit"),
        Call("groups:fit_apart", label="5 single fits"),
        STUDY_QUALITY,
    ),
]

CASES = TARGETS + SCALE + HIERARCHY + VARIANTS + [HELP] + ANALYSES
CASES += [
    *at_three_sizes(
        "features:samples",
        "One subject, through every interface. Small: 8 mm, 60 samples, 10 factors. Usual: 4 mm "
        "(29,398 voxels), 240 samples, 50 factors. Large: 2400 samples.",
    ),
    *at_three_sizes(
        "features:voxels",
        "The variants of a fit to 120 samples, and its maps. Small: 8 mm, 10 factors. Usual: 4 mm"
        " (29,398 voxels), 30 factors. Large: 1.857 mm, which is ten times the voxels.",
    ),
    *at_three_sizes(
        "features:cortex",
        "Both hemispheres of fsaverage5. Small: 60 samples, 10 factors. Usual: 240 samples, 50 "
        "factors. Large: 2400 samples.",
    ),
    *at_three_sizes(
        "features:factors",
        "A fit and its network. Small: 8 mm, 60 samples, 10 factors. Usual: 4 mm, 300 samples of "
        "480 sources, 40 factors. Large: 400 factors.",
    ),
    *at_three_sizes(
        "features:subjects",
        "Two groups. Small: 4 subjects, 8 mm, 40 samples, 5 factors. Usual: 8 subjects, 6 mm, 100"
        " samples, 20 factors. Large: 80 subjects.",
    ),
    *at_three_sizes(
        "features:words",
        "Word decoding at 8 mm. Small: 3 subjects, 12 words, 10 factors, 100 permutations. Usual:"
        " 6 subjects, 40 words, 4 trials, 80 factors, 200 dimensions, 1000 permutations. Large: "
        "10,000.",
    ),
]
