"""The cases of the analyses that follow a fit; `analysis_runs` holds their functions."""

from harness import Call, Case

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
