"""The TFA benchmarks: `nox -s bench -- tfa [CASE ...]`."""

from harness import Call, Case, Peer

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

INTERFACES = [
    Case(
        f"interface-{interface}-{size}",
        f"Default settings on {what}: {resolution} mm, {n_samples} samples, {n_factors} factors.",
        Call(
            "problems:planted",
            {"resolution": resolution, "n_samples": n_samples, "n_factors": n_factors}
            | {"dtype": "float32", "files": interface != "array"},
        ),
        call,
        quality=QUALITY_STANDARDIZED,
    )
    for size, (resolution, n_samples, n_factors) in {
        "small": (8, 60, 10),
        "large": (3, 400, 70),
    }.items()
    for interface, (call, what) in {
        "array": (Call("ours:fit"), "an array"),
        "image": (Call("ours:fit_image", {"in_memory": True}), "an image in memory"),
        "file": (Call("ours:fit_image", {"in_memory": False}), "a `.nii.gz` file, with reading"),
        "command": (Call("commands:fit_command"), "the command line, from start-up to the report"),
    }.items()
] + [
    Case(
        f"interface-{name}",
        f"`neurobasis {' '.join(arguments)}`, from start to exit.{target}",
        None,
        Call("commands:command", {"arguments": arguments}),
    )
    for name, arguments, target in [
        ("help", ["--help"], " Target: 0.2 s."),
        ("demo", ["tfa", "demo"], ""),
    ]
]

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
    Case(
        "word-decoding",
        "9 subjects, 60 words, 100 factors, embeddings of 300 dimensions, both directions, with "
        "1000 permutations. The baseline is the same call with none.",
        None,
        Call("analysis_runs:word_decoding", {"n_permutations": 1000}),
        Call("analysis_runs:word_decoding", {"n_permutations": 0}, label="no permutations"),
        quality=FIGURES,
        rounds=1,
    ),
]

CASES = TARGETS + VARIANTS + INTERFACES + ANALYSES
