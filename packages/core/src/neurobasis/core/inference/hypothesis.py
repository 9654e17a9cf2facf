"""From a linear model's columns to the hypothesis that a group test examines."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from neurobasis.core.typing import FloatArray, IntArray

from .design import Design

# What is left of a column counts as nothing below this share of its length.
_NEGLIGIBLE = 1e-9


@dataclass(frozen=True)
class Hypothesis:
    """A design in orthonormal form, with the rearrangements that its null hypothesis allows.

    Attributes
    ----------
    averaging : sparse array of shape (observations, rows)
        Takes the mean of the rows that make one observation.
    subjects : ndarray of shape (observations,)
        The independent unit to which each observation belongs, numbered from 0.
    within : bool
        Whether each subject has a mean of its own, which the test leaves aside.
    permute : bool
        Whether observations are permuted. Otherwise the signs of whole subjects are flipped.
    tested, nuisance, interactions : ndarray of shape (observations, rank)
        Orthonormal bases, each orthogonal to the others.
    to_estimates : ndarray of shape (effects, effects)
        Turns coordinates in `tested` into the coefficients of the term's columns.
    df : int
        The degrees of freedom of the residuals.
    """

    averaging: sparse.csr_array
    subjects: IntArray
    within: bool
    permute: bool
    tested: FloatArray
    nuisance: FloatArray
    interactions: FloatArray
    to_estimates: FloatArray
    df: int


def build_hypothesis(design: Design, subjects: IntArray) -> Hypothesis:
    """Reduce a design to independent observations, and orthogonalise it."""
    # A term that changes within subjects is tested within them, with one observation for each
    # distinct row of a subject's design. Any other term has one observation for each subject.
    changes = without_subject_means(design.tested / _lengths(design.tested), subjects)
    within = bool(np.linalg.norm(changes) > _NEGLIGIBLE)
    keys = np.column_stack([subjects, design.columns()]) if within else subjects[:, None]
    _, first_rows, observation = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    averaging = _averaging(observation.ravel())
    subjects = subjects[first_rows]
    n_subjects = int(subjects.max()) + 1

    def reduced(columns: FloatArray) -> FloatArray:
        means = averaging @ (columns / _lengths(columns))
        return without_subject_means(means, subjects) if within else means

    # Orthogonalise in turn. Interactions come last, so the term keeps its average effect.
    nuisance = _basis(reduced(design.nuisance))
    own = _beyond(reduced(design.tested), nuisance)
    tested = _basis(own)
    if tested.shape[1] < max(own.shape[1], 1):
        raise ValueError(
            f"The term {design.term!r} cannot be tested: it does not vary, or the formula's other "
            "terms already account for it. Remove those, or test another term."
        )
    interactions = _basis(_beyond(reduced(design.interactions), np.hstack([nuisance, tested])))

    n_parameters = nuisance.shape[1] + tested.shape[1] + interactions.shape[1]
    if within:
        n_parameters += n_subjects
    if len(subjects) <= n_parameters or n_subjects < 2:
        raise ValueError(
            f"{len(subjects)} observations of {n_subjects} subjects are too few for a model with "
            f"{n_parameters} parameters. Add subjects, or remove terms from the formula."
        )

    # A permutation leaves the mean as it is, so it can test only what lies beyond the mean.
    constant = np.full((len(subjects), 1), len(subjects) ** -0.5)
    holds_constant = bool(np.linalg.norm(_beyond(constant, nuisance)) < _NEGLIGIBLE)
    return Hypothesis(
        averaging=averaging,
        subjects=subjects,
        within=within,
        permute=holds_constant,
        tested=tested,
        nuisance=nuisance,
        interactions=interactions,
        to_estimates=np.linalg.inv(tested.T @ own) / _lengths(design.tested)[:, None],
        df=len(subjects) - n_parameters,
    )


def without_subject_means(values: FloatArray, subjects: IntArray) -> FloatArray:
    """Subtract from each row the mean of its subject's rows."""
    means: FloatArray = _averaging(subjects) @ values
    return values - means[subjects]


def _averaging(labels: IntArray) -> sparse.csr_array:
    weights = 1 / np.bincount(labels)[labels]
    return sparse.csr_array((weights, (labels, np.arange(len(labels)))))


def _lengths(columns: FloatArray) -> FloatArray:
    lengths = np.linalg.norm(columns, axis=0)
    return np.where(lengths > 0, lengths, 1.0)


def _beyond(columns: FloatArray, basis: FloatArray) -> FloatArray:
    return columns - basis @ (basis.T @ columns)


def _basis(columns: FloatArray) -> FloatArray:
    """Return an orthonormal basis for what is left of columns that began with unit length."""
    left, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    return left[:, singular_values > _NEGLIGIBLE]
