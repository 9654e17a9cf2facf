"""The language effect in 27 people who heard a story: `python alice.py FOLDER`.

The folder holds regions.csv and words.tsv, from Brennan, Stabler, Van Wagenen, Luh and Hale (2016),
Brain and Language 157-158, 81-94.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from neurobasis import encoding
from neurobasis.core.inference import group_test


def group_effects(folder):
    """Test GPT-2's features of the words, and random ones, in each region."""
    words = pd.read_csv(Path(folder, "words.tsv"), sep="\t")
    regions = pd.read_csv(Path(folder, "regions.csv"))
    series = regions.pivot(index="volume", columns="subject")  # Columns are (region, subject).
    Y = encoding.zscore_runs(series, detrend=True)
    times = 2.0 * series.index

    gpt2 = words.filter(like="gpt2_")
    noise = np.random.default_rng(0).standard_normal(gpt2.shape)
    tests = {}
    for name, values in {"language": gpt2, "noise": noise}.items():
        features = encoding.resample_features(words["onset"], values, times, words["duration"])
        design = encoding.feature_sets_design({name: features}, delays=[1, 2, 3, 4])
        # Principal components keep their variances, as the embeddings that they sum up do.
        model = encoding.banded_ridge_model(Y, design, 5, purge=5, scale=False)
        result = encoding.run_banded_ridge(model)
        correlation = result.metrics["correlation"]
        by_person = correlation.unstack(level=0)
        by_person["all"] = by_person.mean(axis=1)
        tests[name] = group_test(by_person, alternative="greater").table
    return pd.concat(tests)


if __name__ == "__main__":
    print(group_effects(sys.argv[1]).round(4))
