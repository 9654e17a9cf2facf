"""The HTFA estimator."""

import warnings
from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from neurobasis.core.archive import Saveable, StoredState
from neurobasis.core.arrays import check_device
from neurobasis.core.checks import check_choice, check_integer, check_number
from neurobasis.core.seeds import spawn_seeds
from neurobasis.core.typing import FloatArray, PathLike, RandomStateLike
from neurobasis.tfa._inputs.recording import in_layout
from neurobasis.tfa._inputs.settings import explicit_start
from neurobasis.tfa._inputs.study import Study, check_place, labels_in_order, list_subjects, named
from neurobasis.tfa._math.factors import Factors
from neurobasis.tfa._math.hierarchy import (
    GroupFit,
    GroupStart,
    SubjectFit,
    fit_hierarchy,
    fit_subject,
    shape_subjects,
)
from neurobasis.tfa._math.penalties import FactorPrior
from neurobasis.tfa._math.settings import GroupSettings, Standardize
from neurobasis.tfa._math.template import UPDATES, Tree, from_table
from neurobasis.tfa._math.weights import FitStatistics
from neurobasis.tfa._models.base import (
    FITTED_FACTORS,
    FactorModel,
    group_name,
    place_table,
    stack_tables,
)
from neurobasis.tfa._models.tfa import TFA, check_cleaned_alike


def _upgrade_from_1(state: dict[str, Any]) -> None:
    """Version 1 had only radial shapes, and kept the fit without labels as tuples of arrays."""
    state["shape"] = "radial"
    state["mesh"] = None
    if "subjects_" not in state:
        return
    state["shape_deviations_"] = None
    state["_chart"] = None
    blind = [copy(subject) for subject in state["subjects_"]]
    for subject, (centers, widths, weights) in zip(blind, state["_unlabelled"], strict=True):
        subject._store(Factors.of(centers, widths))
        subject.weights_ = weights
    state["_unlabelled"] = None if state["groups_"] is None else blind


class HTFA(Saveable, FactorModel):
    """Hierarchical TFA: a template of factors, and each subject's own version of it.

    Factor k is the same factor in every subject, group and template (Manning et al., 2018,
    NeuroImage 180:243). Subjects may differ in their voxels and number of samples.

    Parameters
    ----------
    n_factors : int, default 50
        K, which must be below the number of voxels.
    shape : {"radial", "free"}, default "radial"
        With ``"free"``, the template takes free shapes as in :class:`TFA`, and each subject's are
        shrunk towards them. Every subject then needs eight or more samples.
    template_update : {"empirical", "fixed", "brainiak"}, default "empirical"
        The covariance Σ of a subject's prior: estimated from fits without a prior; set by the
        voxels' extent; or that, divided by 1 + rounds × subjects whatever the data.
    prior_strength : "auto" or float, default "auto"
        Multiplies the prior's precision. ``"auto"`` chooses it on held-out samples, or on held-out
        blocks of space for subjects with fewer than 8. Under ``"brainiak"`` it is 1.
    init : "pooled", "subject", tuple or fitted model, default "pooled"
        The first template: one fit to all subjects joined in time; one of separate fits to all
        subjects, drawn among the longest; or given factors, as for :class:`TFA`.
    max_rounds : int, default 20
        Most alternations between subjects and template. The last is on all the data.
    kernel : {"rbf", "laplace", "mexican_hat"}, default "rbf"
        The profile φ. A width w is a squared length: 2σ² for ``"rbf"``.
    components_per_factor : {1, 2, 3}, default 1
        M. The components of a factor share one time course.
    loss : {"linear", "soft_l1", "huber", "cauchy", "arctan", "linear+soft_l1"}, default "linear"
        Robust losses keep outliers from moving the factors. The weights are never robust.
    standardize : "auto" or bool, default "auto"
        ``"auto"`` z-scores each voxel within each run, and leaves a lone sample as it is. True also
        z-scores a lone sample, over its voxels.
    mask : "mni152", path, image, array or nilearn masker, or a list of them, optional
        For images: one mask for all subjects, or one for each. By default, each subject's voxels
        that stand out from the background.
    mesh : str, path or list of paths, optional
        For surface data, which are fitted along the cortex: ``"fsaverage5"``, or each hemisphere's
        sphere and anatomical surface, as files or their folder. By default the bundled fsaverage
        mesh that has as many vertices, or a ``SurfaceImage``'s own.
    weight_method : {"ridge", "ols"}, default "ridge"
        The ridge penalty is the variance of the fitted data, but at most 1.
    n_init : int, default 1
        Number of starts for the first template, of which the best is kept.
    width_bounds : (float, float), optional
        The narrowest and the widest factor; see :class:`TFA` for the default.
    subsample : (voxels, samples), optional
        As for :class:`TFA`, in the last round.
    mode : {"fast", "exact"}, default "fast"
        As for :class:`TFA`, in the last round.
    max_iter : int, default 200
        Most iterations of each subject in the last round. 0 freezes the first template.
    tol : float, optional
        As for :class:`TFA`, in the last round.
    device : str, optional
        ``"cuda"`` takes the voxel-sized products on a GPU, through PyTorch.
    n_jobs : int, optional
        Subjects to work on at once. Results do not depend on it.
    random_state : int, Generator, RandomState or None, default 0
        The default fit draws nothing.
    progress : bool, default True
        Whether long work shows a progress bar, on a terminal or in a notebook.

    Attributes
    ----------
    centers_, widths_, component_centers_, component_widths_, component_proportions_ : ndarray
        The template, shaped as in :class:`TFA`.
    shape_deviations_ : sparse array of shape (K, n_voxels), or None
        What free shapes add to the template's radial maps; ``factors_`` is the sum.
    subjects_ : list of TFA
        Each subject's factors and weights.
    subject_ids_ : list
        As given; by default the subjects' paths or positions.
    groups_ : ndarray of shape (n_subjects,) or (n_subjects, n_levels), or None
        The labels that were fitted.
    group_centers_, group_widths_ : dict
        By label. Below the outermost level a key is the tuple of labels that leads to the group.
    center_covariance_, width_variance_, logit_variance_ : ndarray of shape (D, D), float, float
        The spread *between subjects*, within their innermost groups. A subject's prior has this
        covariance, but for ``"brainiak"``, whose prior has the template's.
    template_center_covariance_, template_width_variance_ : ndarray of shape (D, D), float
        The *uncertainty of the template*. For ``"brainiak"`` it measures nothing.
    group_center_covariances_ : dict
        The uncertainty of each group's centres.
    prior_strength_ : float
        The strength that was given or chosen.
    held_out_errors_ : ndarray of shape (n_strengths, 2), or None
        Each strength that was tried, and its held-out error.
    free_centers_, free_widths_ : ndarray of shape (n_subjects, K, D), (n_subjects, K)
        The matched fits without a prior.
    statistics_ : FitStatistics
        Pooled over subjects.
    center_history_, width_history_ : ndarray of shape (n_rounds + 1, K, D), (n_rounds + 1, K)
        The template at the start, and after each round.
    objective_trace_ : ndarray of shape (n_rounds,)
        Summed over subjects. All entries but the last are on sketches, and have another level.
    n_rounds_ : int
        The number of rounds.
    stop_reason_ : {"converged", "stalled", "objective", "max_rounds"}
        The template stopped moving, its moves stopped shrinking, or the objective stopped falling.
    converged_ : bool
        Whether the rounds ended before ``max_rounds``.
    coords_, space_
        All subjects' voxels if they share a grid, and else those of the subject with the most.

    Examples
    --------
    >>> from neurobasis.tfa import HTFA, make_htfa_data
    >>> study = make_htfa_data((16, 16), n_subjects=4, n_factors=3, random_state=0)
    >>> htfa = HTFA(n_factors=3, standardize=False).fit(study.data, coords=study.coords)
    >>> htfa.centers_.shape, htfa.subjects_[0].weights_.shape
    ((3, 2), (100, 3))
    """

    _stored_state = StoredState(
        fitted={
            **FITTED_FACTORS,
            "subjects_": list,
            "subject_ids_": list,
            "groups_": np.ndarray | None,
            "group_centers_": dict,
            "group_widths_": dict,
            "group_center_covariances_": dict,
            "center_covariance_": "dimensions dimensions",
            "width_variance_": float,
            "logit_variance_": float,
            "template_center_covariance_": "dimensions dimensions",
            "template_width_variance_": float,
            "prior_strength_": float,
            "held_out_errors_": "strengths columns",
            "free_centers_": "subjects factors dimensions",
            "free_widths_": "subjects factors",
            "center_history_": "templates factors dimensions",
            "width_history_": "templates factors",
            "n_rounds_": int,
            "_priors": dict,  # of new subjects, by their group's key or None
            "_first": tuple,  # the first template's centres, widths and proportions
            "_free": list,  # the same of each subject's fit without a prior
            "_unlabelled": list | None,  # of a grouped fit: the subjects, fitted without labels
            "_fingerprints": "subjects projections",  # by which a refit recognises the data
        },
        upgrades=[_upgrade_from_1],
    )

    def __init__(
        self,
        n_factors: int = 50,
        *,
        shape: str = "radial",
        template_update: str = "empirical",
        prior_strength: float | str = "auto",
        init: Any = "pooled",
        max_rounds: int = 20,
        kernel: str = "rbf",
        components_per_factor: int = 1,
        loss: str = "linear",
        standardize: Standardize = "auto",
        mask: Any = None,
        mesh: Any = None,
        weight_method: str = "ridge",
        n_init: int = 1,
        width_bounds: tuple[float, float] | None = None,
        subsample: tuple[float | None, float | None] | None = None,
        mode: str = "fast",
        max_iter: int = 200,
        tol: float | None = None,
        device: str | None = None,
        n_jobs: int | None = None,
        random_state: RandomStateLike = 0,
        progress: bool = True,
    ) -> None:
        self.n_factors = n_factors
        self.shape = shape
        self.template_update = template_update
        self.prior_strength = prior_strength
        self.init = init
        self.max_rounds = max_rounds
        self.kernel = kernel
        self.components_per_factor = components_per_factor
        self.loss = loss
        self.standardize = standardize
        self.mask = mask
        self.mesh = mesh
        self.weight_method = weight_method
        self.n_init = n_init
        self.width_bounds = width_bounds
        self.subsample = subsample
        self.mode = mode
        self.max_iter = max_iter
        self.tol = tol
        self.device = device
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.progress = progress

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        coords: Any = None,
        groups: Any = None,
        subject_ids: Sequence[Any] | None = None,
        runs: Sequence[Any] | None = None,
        confounds: Sequence[Any] | None = None,
        free_fits: Sequence[Any] | None = None,
    ) -> Self:
        """Find the template, and each subject's factors and weights.

        Parameters
        ----------
        X : list with one item per subject, or a folder or pattern with one file per subject
            An item is what :meth:`TFA.fit` takes, such as an array (n_samples, n_voxels), an image,
            a path or a list of runs. Paths are read by the worker that fits them.
        y : None
            Ignored.
        coords : array of shape (n_voxels, 2 or 3), or a list with one per subject, optional
            The position of each column of an array, or of surface data in place of a mesh.
        groups : array of shape (n_subjects,) or (n_subjects, n_levels), optional
            Strings or integers, with the outermost level first. A dict, or a Series or DataFrame
            that is indexed by the subjects' names, is taken by name.
        subject_ids : list, optional
            Names for messages and tables. No subject may occur twice.
        runs : list with one item per subject, optional
            Each subject's run labels, as in :meth:`TFA.fit`.
        confounds : list with one item per subject, optional
            Each subject's confounds, as in :meth:`TFA.fit`.
        free_fits : list of fitted TFA, optional
            Each subject's fit without a prior, if you have them already.

        Returns
        -------
        HTFA
            This estimator, fitted.
        """
        if y is not None and coords is None and np.ndim(y) == 2:
            raise TypeError("The second argument of fit is ignored; pass coordinates as coords=.")
        settings, study = self._check(
            X,
            coords=coords,
            runs=runs,
            mask=self.mask,
            confounds=confounds,
            subject_ids=subject_ids,
        )
        n = len(study.subjects)
        groups = labels_in_order(groups, [subject.name for subject in study.subjects])
        tree = Tree.of(groups, n)
        if n < 2:
            raise ValueError(
                "X holds one subject, and a hierarchy needs at least two. Use TFA, or split a "
                "stack with a map for each subject by nibabel.four_to_three."
            )
        if tree.n_levels and self.template_update == "brainiak":
            raise ValueError(
                "template_update='brainiak' has no groups; use 'empirical' or 'fixed'."
            )
        if free_fits is not None and len(free_fits) != n:
            raise ValueError(
                f"free_fits has {len(free_fits)} items; give one for each of {n} subjects."
            )
        if any(getattr(fit, "prior", None) is not None for fit in free_fits or ()):
            raise ValueError(
                "free_fits were fitted under a prior, which hides how far subjects differ. Give "
                "separate TFA fits, or leave free_fits out."
            )

        with study.sketched():
            shape = self.n_factors, self.components_per_factor, study.coords.shape[1]
            init = self.init
            if not isinstance(init, str):
                init = _given_factors(init, shape, "init")
            if free_fits is not None:
                free_fits = [_given_factors(fit, shape, "free_fits") for fit in free_fits]
            if study.chart is not None:
                init = in_layout(init, study.coords, study.chart)
            result = fit_hierarchy(study, settings, tree, init, free_fits)
        self._keep(result, study, settings)
        self.groups_ = None if groups is None else tree.labels.reshape(np.shape(groups))
        self._warn()
        return self

    def _check(
        self, X: Any, *, like: Sequence[TFA] = (), **reading: Any
    ) -> tuple[GroupSettings, Study]:
        """Check the settings, and the subjects as far as their headers allow.

        Weights must be comparable with those of the fitted subjects ``like``, whose ridge penalty
        may exceed 1 if they were stored in version 1.
        """
        update = check_choice("template_update", self.template_update, UPDATES)
        if isinstance(self.prior_strength, str):
            check_choice("prior_strength", self.prior_strength, ["auto"])
            strength = 1.0 if update == "brainiak" else None
        else:
            strength = check_number("prior_strength", self.prior_strength, minimum=0)
        if isinstance(self.init, str):
            check_choice("init", self.init, ["pooled", "subject"])
        settings = GroupSettings(
            subject=replace(self._settings(), capped=all(fit.ridge_ <= 1 for fit in like)),
            template_update=update,
            prior_strength=strength,
            max_rounds=check_integer("max_rounds", self.max_rounds, minimum=1),
            seed=spawn_seeds(self.random_state, 1)[0],
        )
        check_device(self.device, self.n_jobs)
        subjects = list_subjects(X, mesh=self.mesh, **reading)
        return settings, Study(subjects, settings.subject, self.n_jobs, self.progress)

    @property
    def _start(self) -> GroupStart:
        """The start of the fit, from which a permutation test refits under other labels."""
        free_fits = [Factors(*arrays) for arrays in self._free]
        return GroupStart(
            Factors(*self._first), free_fits, self.prior_strength_, self.held_out_errors_
        )

    def _keep(self, result: GroupFit, study: Study, settings: GroupSettings) -> None:
        start, rounds = result.start, result.labelled.rounds
        hierarchy = rounds.hierarchy

        # The template.
        self.coords_ = np.asarray(study.coords, dtype=np.float64)
        self._chart = study.chart
        self._store(hierarchy.template, result.labelled.deviations)
        self.space_ = study.space
        self.template_center_covariance_ = hierarchy.uncertainty(0).centers
        self.template_width_variance_ = hierarchy.uncertainty(0).widths

        # The groups.
        self.group_centers_: dict[Hashable, FloatArray] = {}
        self.group_widths_: dict[Hashable, FloatArray] = {}
        self.group_center_covariances_: dict[Hashable, FloatArray] = {}
        self._priors: dict[Hashable, FactorPrior] = {None: hierarchy.prior(0)}
        for node, key in enumerate(hierarchy.tree.keys[1:], start=1):
            group = from_table(hierarchy.nodes[node])
            self.group_centers_[key], self.group_widths_[key] = self._places(group)
            self.group_center_covariances_[key] = hierarchy.uncertainty(node).centers
            self._priors[key] = hierarchy.prior(node)

        # The subjects, and how they spread.
        self.subjects_ = self._subject_models(result.labelled.subjects, study, settings)
        self.subject_ids_ = [subject.name for subject in study.subjects]
        self.statistics_ = FitStatistics.pooled([each.statistics_ for each in self.subjects_])
        self.center_covariance_ = hierarchy.spread.centers
        self.width_variance_ = hierarchy.spread.widths
        self.logit_variance_ = hierarchy.spread.logits

        # The course of the fit.
        self.free_centers_ = np.stack([fit.mean_centers for fit in start.free_fits])
        self.free_widths_ = np.stack([fit.mean_widths for fit in start.free_fits])
        self.prior_strength_ = start.prior_strength
        self.held_out_errors_ = start.held_out_errors
        self.center_history_ = np.stack([each.mean_centers for each in rounds.templates])
        self.width_history_ = np.stack([each.mean_widths for each in rounds.templates])
        self.objective_trace_ = np.array(rounds.objectives)
        self.n_rounds_ = hierarchy.n_rounds
        self.stop_reason_ = rounds.reason or "max_rounds"
        self.converged_ = rounds.reason is not None

        # What a permutation test needs.
        self._first = start.template.arrays
        self._free = [fit.arrays for fit in start.free_fits]
        self._unlabelled = None
        if result.unlabelled is not result.labelled:
            self._unlabelled = self._subject_models(result.unlabelled.subjects, study, settings)
        self._fingerprints = np.array(study.fingerprints)

    def _subject_models(
        self, results: Sequence[SubjectFit], study: Study, settings: GroupSettings
    ) -> list[TFA]:
        """Wrap each subject's fit in the TFA that would repeat it."""
        shared = {name: getattr(self, name) for name in TFA().get_params() if name != "prior"}
        models = []
        for result, subject, layout in zip(results, study.subjects, study.layouts, strict=True):
            own = {
                "prior": result.prior,
                "init": result.start.arrays,
                "mask": subject.mask,
                "random_state": settings.seed,
                "progress": False,
            }
            model = TFA(**(shared | own))
            if layout.chart is None and np.array_equal(layout.coords, self.coords_):
                layout = replace(layout, chart=self._chart)  # plain columns at the fitted vertices
            model._keep(result.fit, layout)
            models.append(model)
        return models

    def _warn(self) -> None:
        pairs = zip(self.subject_ids_, self.subjects_, strict=True)
        slow = [name for name, subject in pairs if subject.stop_reason_ == "max_iter"]
        notes = []
        if slow:
            notes.append(
                f"Subjects {slow} were still improving after max_iter={self.max_iter} steps."
            )
        if not self.converged_:
            notes.append(f"The template was still moving after max_rounds={self.max_rounds}.")
        if notes:
            warnings.warn(" ".join([*notes, "Raise the limit."]), ConvergenceWarning, stacklevel=3)

    def fit_subjects(
        self,
        X: Any,
        *,
        coords: Any = None,
        groups: Sequence[Any] | None = None,
        mask: Any = None,
        runs: Sequence[Any] | None = None,
        confounds: Sequence[Any] | None = None,
    ) -> list[TFA]:
        """Fit new subjects under the template's prior, which stays as it is.

        Parameters
        ----------
        X : list with one item per subject, or a folder or pattern
            The subjects' data, as in :meth:`fit`.
        coords : array or list of arrays, optional
            As in :meth:`fit`. Arrays without it lie at the fitted subjects' common voxels.
        groups : list, optional
            A key of ``group_centers_`` for each subject, to use that group's template.
        mask : path, image, array or masker, or a list of them, optional
            By default the model's, unless each subject had its own.
        runs : list with one item per subject, optional
            Each subject's run labels, as in :meth:`TFA.fit`.
        confounds : list with one item per subject, optional
            Each subject's confounds, as in :meth:`TFA.fit`.

        Returns
        -------
        list of TFA
            One fitted model for each subject, with the template's numbering.
        """
        check_is_fitted(self)
        if mask is None and not isinstance(self.mask, list | tuple):
            mask = self.mask
        # Plain columns without coordinates lie at the fitted subjects' voxels.
        if coords is None and isinstance(X, list | tuple | np.ndarray) and len(X):
            first = X[0][0] if isinstance(X[0], list | tuple) else X[0]
            if isinstance(first, np.ndarray) and first.ndim <= 2:
                if not all(np.array_equal(s.coords_, self.coords_) for s in self.subjects_):
                    raise ValueError("The fitted subjects differ in their voxels; give coords.")
                coords, mask = self.coords_, None
        reading = {"coords": coords, "mask": mask, "runs": runs, "confounds": confounds}
        settings, study = self._check(X, like=self.subjects_, **reading)
        n = len(study.subjects)
        keys: list[Hashable] = [None] * n
        if groups is not None:
            keys = [tuple(group) if np.ndim(group) else group for group in groups]
        if len(keys) != n or not set(keys) <= set(self._priors):
            raise ValueError(
                f"groups must give each of the {n} subjects one of {list(self.group_centers_)}; "
                f"found {keys}."
            )
        priors = [[self._priors[key]] for key in keys]
        starts = [[self._priors[key].mean] for key in keys]
        results = study.map_data(partial(fit_subject, settings=settings), priors, starts)
        fits = [result for (result,) in results]
        if self.shape_deviations_ is not None:
            expected = [self.shape_deviations_] * n
            fits = shape_subjects(study, settings.subject, fits, self.coords_, expected)
        models = self._subject_models(fits, study, settings)
        for subject, model in zip(study.subjects, models, strict=True):
            check_new_subject(subject.name, model, self)
        return models

    def transform(self, X: Any, **reading: Any) -> list[FloatArray]:
        """Return the weights (n_samples, K) of each new subject; see :meth:`fit_subjects`.

        For more data of a subject who was fitted, use ``subjects_[i].transform``.

        Parameters
        ----------
        X : list with one item per subject, or a folder or pattern
            The subjects' data, as in :meth:`fit`.
        **reading
            The other arguments of :meth:`fit_subjects`.

        Returns
        -------
        list of ndarray of shape (n_samples, K)
            Each subject's weights.
        """
        return [subject.weights_ for subject in self.fit_subjects(X, **reading)]

    def fit_transform(self, X: Any, y: Any = None, **reading: Any) -> list[FloatArray]:
        """Fit, and return each subject's weights, of shape (n_samples, K).

        Parameters
        ----------
        X : list with one item per subject, or a folder or pattern
            The subjects' data, as in :meth:`fit`.
        y : None
            Ignored.
        **reading
            The other arguments of :meth:`fit`.

        Returns
        -------
        list of ndarray of shape (n_samples, K)
            Each subject's weights.
        """
        return [weights.copy() for weights in self.fit(X, y, **reading).weights_]

    def score(self, X: Any, y: Any = None, **reading: Any) -> float:
        """Return the pooled R² of new subjects, each fitted by :meth:`fit_subjects`.

        Parameters
        ----------
        X : list with one item per subject, or a folder or pattern
            The subjects' data, as in :meth:`fit`.
        y : None
            Ignored.
        **reading
            The other arguments of :meth:`fit_subjects`.

        Returns
        -------
        float
            R² over all subjects.
        """
        return FitStatistics.pooled([s.statistics_ for s in self.fit_subjects(X, **reading)]).r2

    @property
    def weights_(self) -> list[FloatArray]:
        """Each subject's weights, of shape (n_samples, K)."""
        check_is_fitted(self)
        return [subject.weights_ for subject in self.subjects_]

    def subject_table(self) -> pd.DataFrame:
        """Describe each subject, as the command's ``subjects.tsv`` does.

        Returns
        -------
        DataFrame
            Columns ``subject``, ``group`` if there are any, ``samples``, ``voxels``, ``r2``, and
            the root-mean-square ``distance`` of the subject's centres from the template's.
        """
        check_is_fitted(self)
        fits = self.subjects_
        table = pd.DataFrame({"subject": [str(name) for name in self.subject_ids_]})
        if self.groups_ is not None:
            table["group"] = [group_name(tuple(row)) for row in self.groups_.reshape(len(fits), -1)]
        offsets = np.array([fit.centers_ for fit in fits]) - self.centers_
        return table.assign(
            samples=[len(fit.weights_) for fit in fits],
            voxels=[len(fit.coords_) for fit in fits],
            r2=[fit.statistics_.r2 for fit in fits],
            distance=np.sqrt((offsets**2).sum(axis=2).mean(axis=1)),
        )

    def subject_center_table(self) -> pd.DataFrame:
        """Give each subject's factors, as the command's ``subject_centers.tsv`` does.

        Returns
        -------
        DataFrame
            The centre and ``width``, by subject and factor.
        """
        check_is_fitted(self)
        tables = [place_table(fit.centers_, fit.widths_) for fit in self.subjects_]
        return stack_tables("subject", self.subject_ids_, tables)

    def group_center_table(self) -> pd.DataFrame:
        """Give each group's factors, as the command's ``group_centers.tsv`` does.

        Returns
        -------
        DataFrame
            The centre and ``width``, by group and factor.
        """
        check_is_fitted(self)
        if self.groups_ is None:
            raise ValueError("The model was fitted without groups; use factor_table().")
        keys = list(self.group_centers_)
        tables = [place_table(self.group_centers_[key], self.group_widths_[key]) for key in keys]
        return stack_tables("group", map(group_name, keys), tables)

    def weight_table(self) -> pd.DataFrame:
        """Give each subject's time courses, as the command's ``weights.tsv`` does.

        Returns
        -------
        DataFrame
            The ``run`` and each factor's weight, by subject and sample.
        """
        check_is_fitted(self)
        tables = [fit.weight_table() for fit in self.subjects_]
        return stack_tables("subject", self.subject_ids_, tables)

    def report(self, path: PathLike, test: Any = None) -> None:
        """Write a self-contained HTML report, with a :func:`permutation_test` if one is given.

        Parameters
        ----------
        path : path
            The file to write. An earlier one is replaced only once the new one is complete.
        test : GroupTest or EffectTest, optional
            A test of this fit, to show in a section of its own.
        """
        from neurobasis.tfa._report import write_group_report

        check_is_fitted(self)
        write_group_report(self, path, [] if test is None else [test])

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "subjects_")


def check_new_subject(name: Hashable, new: TFA, model: HTFA) -> None:
    """Refuse a new subject whose weights would not be comparable with the fitted subjects'."""
    box, usual = (np.percentile(each.coords_, [0, 100], axis=0) for each in (new, model))
    check_place(name, box, usual)
    with named(name):
        if len(new.weights_) == 1 and model.standardize and min(map(len, model.weights_)) > 1:
            raise ValueError(
                "X is a single sample, which cannot be z-scored over time as the fitted subjects "
                "were. Pass whole runs."
            )
        if new.means_ is None and all(each.cleaned_ != new.cleaned_ for each in model.subjects_):
            check_cleaned_alike(not new.cleaned_, new.cleaned_)


def _given_factors(given: Any, shape: tuple[int, int, int], name: str) -> Factors:
    return explicit_start(given, shape, name).with_components(shape[1])
