"""Data, timed work and quality of the analyses that follow a fit."""

import os
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from nibabel.affines import apply_affine
from problems import zscore
from scipy.signal import detrend
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from neurobasis.tfa import TFA, held_out_reconstruction


def haxby():
    """Twelve runs of one slice. A volume has the category whose block it lies in."""
    folder = Path(os.environ["NEUROBASIS_TEST_DATA"], "fmri/haxby")
    mask = nibabel.load(folder / "mask_slice.nii.gz")
    inside = mask.get_fdata() > 0
    parts, labels, times = [], np.full((12, 121), "rest", dtype="U16"), 2.5 * np.arange(121)
    for run, row in enumerate(labels, start=1):
        volumes = nibabel.load(folder / f"run{run:02}_slice.nii.gz").get_fdata()
        parts.append(zscore(detrend(volumes[inside].T, axis=0)))
        for onset, duration, name in pd.read_table(folder / f"run{run:02}_events.tsv").to_numpy():
            row[(times >= onset) & (times < onset + duration)] = name
    return {
        "X": np.vstack(parts),
        "coords": apply_affine(mask.affine, np.argwhere(inside)),
        "runs": np.repeat(np.arange(12), 121),
        "labels": labels.ravel(),
    }


def held_out(stopwatch, X, coords, runs, seed, shuffle=False):
    first = np.isin(runs, np.random.default_rng(seed).permutation(12)[:6]) if shuffle else runs < 6
    halves = np.flatnonzero(first), np.flatnonzero(~first)
    with stopwatch:
        scores = held_out_reconstruction(
            TFA(30), X, coords=coords, runs=runs, cv=[halves, halves[::-1]], random_state=seed
        )
    return scores.summary["ridge"].to_dict()


def decode_categories(stopwatch, X, coords, runs, labels):
    predicted = labels.copy()
    with stopwatch:
        for run in np.unique(runs):
            train, shown = runs != run, labels != "rest"
            model = TFA(30).fit(X[train], coords=coords, runs=runs[train])
            classifier = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")
            classifier.fit(model.weights_[shown[train]], labels[train & shown])
            predicted[~train] = classifier.predict(model.transform(X[~train]))
    return {"predicted": predicted}


def figures(answer):
    return {name: float(value) for name, value in answer.items()}


def accuracy(answer, labels):
    return {"accuracy": np.mean((answer["predicted"] == labels)[labels != "rest"])}
