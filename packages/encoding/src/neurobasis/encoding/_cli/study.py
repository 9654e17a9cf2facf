"""From one subject's runs and bands to clean responses, their design and their folds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from neurobasis.core.bids import Run, Runs, is_selected
from neurobasis.core.checks import check_number, listing
from neurobasis.core.images import ImageSpace, confound_matrix, run_codes
from neurobasis.core.typing import BoolArray, IntArray
from neurobasis.encoding._inputs.cleaning import RunCleaning, slow_cosines
from neurobasis.encoding._inputs.clips import recurring_rows
from neurobasis.encoding._inputs.design import (
    FeatureSetsDesign,
    check_delays,
    feature_sets_design,
)
from neurobasis.encoding._inputs.repeats import repeated_stimuli
from neurobasis.encoding._inputs.responses import StoredImages, read_responses, read_stored

from .bands import Band, EventBand, are_conditions, read_band, undelayed_features
from .options import Options, read_lags

#: Nesting by run needs a test, a tuning and a training stimulus.
_FEWEST_STIMULI = 3
#: Seconds for which the haemodynamic response ties volumes together.
_RESPONSE_LENGTH = 10
#: Seconds, where the runs' own repetition time is not known.
_USUAL_TR = 2.5


class Images(NamedTuple):
    """A subject's cleaned responses."""

    training: StoredImages
    test: StoredImages | None


@dataclass(frozen=True, eq=False)
class Study:
    """One subject's runs and bands, checked. Only `read_images` reads more than headers."""

    runs: Runs
    bands: dict[str, Band]
    options: Options
    lags: list[int]
    #: For each run, whether it is scored and not fitted.
    is_test: BoolArray
    #: For each run, the volumes that are not trimmed.
    kept: list[IntArray]
    #: For each run, the number of its stimulus.
    stimuli: IntArray
    #: Whether features are cleaned of drifts alone, which other subjects have too.
    share_design: bool = False

    @classmethod
    def of(cls, runs: Runs, files: Mapping[str, list[Path]], options: Options) -> Self:
        """Read the bands, of which `files` has one file for each run, and settle the options."""
        columns = options.band_columns()
        bands = {
            name: read_band(name, own, runs, columns.get(name), options.resample)
            for name, own in files.items()
        }
        are_events = [isinstance(band, EventBand) for band in bands.values()]
        if options.resample and not any(are_events):
            raise ValueError("--resample applies to events, but no band has any. Leave it out.")

        tr = known_tr(runs)
        if options.delays is not None:
            lags = read_lags(options.delays, tr)
        elif options.resample == "hrf" and all(are_events):
            lags = [0]
        else:
            lags = read_lags(f"0-{_RESPONSE_LENGTH}s", tr or _USUAL_TR)
        check_delays(lags, runs.lengths)
        if options.high_pass is not None:
            _check_high_pass(options.high_pass, runs.t_r)

        first, last = options.trimmed(tr)
        if first + last > min(runs.lengths) - 2:
            raise ValueError(
                f"--trim drops {first + last} volumes, of a run of {min(runs.lengths)}. Trim less."
            )
        kept: list[IntArray] = [np.arange(first, length - last) for length in runs.lengths]
        is_test = _test_runs(runs, options.test or [])
        study = cls(runs, bands, options, lags, is_test, kept, np.arange(len(runs)))
        if study.has_test and options.outer_folds:
            raise ValueError("--test replaces the outer folds. Leave out --outer-folds.")
        study = replace(study, stimuli=study._find_stimuli())
        if study.has_test and not study._is_task:
            study._check_test_clips()
        return study

    @property
    def inputs(self) -> list[Any]:
        """The files that no output may replace."""
        return [self.runs.inputs, self.options.mask, *(band.files for band in self.bands.values())]

    @property
    def has_test(self) -> bool:
        """Whether there are test runs, which replace cross-validation."""
        return bool(self.is_test.any())

    @property
    def by_run(self) -> bool:
        """Whether folds are whole runs. Otherwise they are stretches of time."""
        return len(set(self.stimuli[~self.is_test])) >= _FEWEST_STIMULI

    @property
    def purge(self) -> int:
        """The volumes between a held-out stretch of time and the training volumes."""
        response = math.ceil(_RESPONSE_LENGTH / (known_tr(self.runs) or _USUAL_TR))
        return self.options.purge or max(response, max(self.lags) - min(self.lags))

    @cached_property
    def codes(self) -> IntArray:
        """The run of each volume, trimmed or not."""
        return np.repeat(np.arange(len(self.runs)), self.runs.lengths)

    def features(self) -> dict[str, pd.DataFrame]:
        """Return each band's values at all volumes, before their delays."""
        centre, detrend = self._cleans, self.options.detrend and self.by_run
        return {
            name: undelayed_features(band, self.codes, centre=centre, detrend=detrend)
            for name, band in self.bands.items()
        }

    def rows(self, *, test: bool) -> IntArray:
        """Return the places, among all volumes, of the training or test runs' kept volumes."""
        starts = np.cumsum([0, *self.runs.lengths])
        return np.concatenate([starts[run] + self.kept[run] for run in self._numbers(test)])

    def design(self, *, test: bool = False) -> FeatureSetsDesign:
        """Return the delayed, trimmed and cleaned features of the training or test runs.

        By the Frisch-Waugh-Lovell theorem, the weights are those of a model in which every run has
        its own unpenalised coefficient for each confound. Cleaning before the delays would not be
        enough: a delayed copy of a clean feature overlaps the confounds again.

        Where folds divide a run, features lose only their mean. Cleaning ties a run's volumes
        together, and features that were tied alike would predict held-out volumes from the rest.
        """
        # Tables are padded at the edges of runs; events reach across the edges.
        codes = self.codes
        features = self.features()
        design = feature_sets_design(features, runs=codes, delays=self.lags, stimuli=codes)
        for block, band in zip(design._blocks, self.bands.values(), strict=True):
            if isinstance(band, EventBand):
                block[:] = np.hstack([band.delayed(lag) for lag in self.lags])

        rows = self.rows(test=test)
        X = design.X[rows]
        cleaning = self.cleaning(test=test)
        if self._cleans and self.by_run:
            self.cleaning(test=test, drifts_only=self.share_design)(X, out=X)
        elif self._cleans:
            RunCleaning(cleaning.codes)(X, out=X)
        stimuli = repeated_stimuli([], cleaning.codes, self.stimuli[codes[rows]])
        features = {name: table.iloc[rows] for name, table in features.items()}
        return replace(
            design,
            X=X,
            features=features,
            runs=cleaning.codes,
            cleaning=cleaning,
            stimuli=stimuli,
            finds_clips=not self._is_task,
        )

    def cleaning(self, *, test: bool, drifts_only: bool = False) -> RunCleaning:
        """Return what is removed from the training or the test runs, once they are trimmed."""
        tables = []
        for number in self._numbers(test):
            kept = self.kept[number]
            table = self.runs[number].confounds
            own = np.empty((len(kept), 0))
            if table is not None:
                if drifts_only:
                    table = table.filter(regex=r"(?i)^cosine")
                own = confound_matrix(table.iloc[kept], np.zeros_like(kept))
            if self.options.high_pass:
                cosines = slow_cosines(len(kept), self.runs.t_r, self.options.high_pass)
                own = np.hstack([own, cosines])
            tables.append(own)
        rows = self.rows(test=test)
        codes = run_codes(self.codes[rows], len(rows))
        return RunCleaning(codes, confound_matrix(tables, codes), self.options.detrend)

    def read_images(self) -> Images:
        """Read, trim and clean the training runs, and any test runs at the same voxels."""
        training = self._read(None, test=False)
        if not self.has_test:
            return Images(training, None)
        return Images(training, self._read(training.space, test=True))

    def _read(self, space: ImageSpace | None, *, test: bool) -> StoredImages:
        numbers = self._numbers(test)
        mask = self.options.mask or self.runs.mask
        files = [self.runs[number].images for number in numbers]
        images = read_stored(files, mask=mask, space=space, name="BOLD")
        volumes = np.flatnonzero(np.isin(self.codes, numbers))
        images = images.keep(np.searchsorted(volumes, self.rows(test=test)))
        read_responses(images, len(images.data))  # Cleaning would spread a stray NaN over its run.
        if not self._cleans:
            return images
        return images.clean(partial(self.cleaning(test=test), standardize=self.options.zscore))

    def describe(self) -> dict[str, str]:
        """Say what was understood of the command's inputs, with a line under each heading."""
        runs, options = self.runs, self.options
        has_events = any(isinstance(band, EventBand) for band in self.bands.values())
        lines = dict(runs.summary(times=has_events))
        if options.mask is not None:
            lines["Mask"] = options.mask
        elif runs.mask is not None:
            lines["Mask"] = "the voxels inside every run's brain mask"
        else:
            lines["Mask"] = "all but background, and what is blank or not finite in any run"
        tr = known_tr(runs)
        if any(options.trimmed(tr)):
            lines["Trimmed"] = "the first {} and last {} volumes".format(*options.trimmed(tr))
        if options.high_pass:
            lines["High-pass"] = f"periods over {options.high_pass:g} s are removed"
        for name, band in self.bands.items():
            lines[f"Band {name}"] = band.description

        lines["Delays"] = f"{', '.join(map(str, self.lags))} volumes"
        if tr is not None:
            lines["Delays"] += f" ({min(self.lags) * tr:g} to {max(self.lags) * tr:g} s)"
        repeats = [np.flatnonzero(self.stimuli == each) for each in np.unique(self.stimuli)]
        repeated = [self._names(own) for own in repeats if len(own) > 1]
        if repeated:
            lines["Repeats"] = "; ".join(repeated)
        if self.has_test:
            lines["Test runs"] = self._names(self._numbers(test=True))
        if self.by_run:
            lines["Folds"] = "whole runs" + (", with repeats together" if repeated else "")
            if options.purge:
                lines["Folds"] += "; --purge is not needed between runs"
        else:
            lines["Folds"] = (
                f"stretches of time with a gap of {self.purge} volumes, as there are fewer than "
                f"{_FEWEST_STIMULI} stimuli to train on"
            )
        if not has_events and any(run.events_file for run in runs):
            lines["Not used"] = "the runs' events; --band events adds them"
        return lines

    @property
    def _cleans(self) -> bool:
        options = self.options
        return bool(options.detrend or options.zscore or options.high_pass or self.runs.confounds)

    @property
    def _widest(self) -> str:
        return max(self.bands, key=lambda name: len(self.bands[name].names))

    @property
    def _is_task(self) -> bool:
        """Whether the stimulus repeats on purpose, as a task's conditions do."""
        return self.options.known_items or are_conditions(self.bands[self._widest])

    def _numbers(self, test: bool) -> list[int]:
        return [number for number, is_test in enumerate(self.is_test) if is_test == test]

    def _names(self, numbers: Any) -> str:
        return listing([self.runs[int(number)].name for number in numbers], 3)

    def _find_stimuli(self) -> IntArray:
        """Number each run's stimulus, and refuse a test of one that was trained on."""
        distinct = np.arange(len(self.runs))
        features = [table.to_numpy() for table in self.features().values()]
        by_volume = repeated_stimuli(features, self.codes)
        if by_volume is None:
            return distinct
        stimuli = by_volume[np.searchsorted(self.codes, distinct)]
        trained = stimuli[~self.is_test]
        seen = np.flatnonzero(self.is_test & np.isin(stimuli, trained))

        # A task is to be predicted in new runs, even if they have the same timing.
        if self._is_task and (len(seen) or len(set(trained)) < _FEWEST_STIMULI):
            return distinct
        if len(seen):
            twins = np.flatnonzero(~self.is_test & (stimuli == stimuli[seen[0]]))
            raise ValueError(
                f"The test run {self._names(seen[:1])} has the features of {self._names(twins)}, "
                "so any rich features would predict it. Add those runs to --test."
            )
        return stimuli

    def _check_test_clips(self) -> None:
        """Refuse test runs that present a clip of the training runs."""
        features = self.features()[self._widest].to_numpy()
        train = self.rows(test=False)
        seen = train[recurring_rows(features, train, self.rows(test=True), reach=0)]
        if len(seen):
            raise ValueError(
                f"The test runs present {len(seen):,} volumes of "
                f"{self._names(np.unique(self.codes[seen]))} again, so any rich features would "
                "predict them. Cut those clips off with --trim, or leave out --test."
            )


def known_tr(runs: Runs) -> float | None:
    """Return the runs' one repetition time, or None: only events and seconds need it."""
    try:
        return runs.t_r
    except ValueError:
        return None


def _check_high_pass(period: float, tr: float) -> None:
    if check_number("--high-pass", period) < 8 * tr:
        raise ValueError(
            f"--high-pass is {period:g}, which would remove much of the signal. Give the period in "
            "seconds, such as 128, and not a frequency."
        )


def _test_runs(runs: Runs, patterns: list[str]) -> BoolArray:
    """Mark the runs that any ``--test`` names."""
    is_test = np.zeros(len(runs), dtype=bool)
    for pattern in patterns:
        named = [_is_named(run, pattern) for run in runs]
        if not any(named):
            raise ValueError(
                f"--test {pattern} names none of the runs, such as {runs[0].name}. "
                "Give the test runs among the others, and name them by an entity such as run-5."
            )
        is_test |= named
    if is_test.all():
        raise ValueError(f"--test names all runs, such as {runs[0].name}. Leave some to train on.")
    return is_test


def _is_named(run: Run, pattern: str) -> bool:
    """Tell whether a run has a pattern's file name, or else its entities, as in ``--select``."""
    if any(fnmatchcase(file.name, Path(pattern).name) for file in run.files):
        return True
    if "." in pattern or not all("-" in word for word in pattern.replace("_", ",").split(",")):
        return False
    return is_selected(run, pattern)
