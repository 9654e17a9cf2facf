"""nilearn's ``development_fmri``, preprocessed for TFA. ``python -m`` runs two analyses of it."""

import hashlib
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neurobasis.core.archive import ArchiveError, Saveable, load, save
from neurobasis.core.checks import check_choice, check_integer
from neurobasis.core.images import ImageSpace, clean_runs, read_images
from neurobasis.core.parallel import parallel_map
from neurobasis.core.tables import read_table
from neurobasis.core.typing import BoolArray, FloatArray, PathLike

_RECIPE = 1  # part of the cache's key: raise it when the preprocessing changes


@dataclass(frozen=True, eq=False, repr=False)
class DevelopmentData(Saveable):
    """The result of :func:`load_development_fmri`. Each list has one entry per subject.

    Attributes
    ----------
    data : list of ndarray of shape (n_samples, n_voxels)
        In float32, not z-scored. Subjects differ in their voxels.
    spaces : list of ImageSpace
        The masks and grids of those voxels.
    confounds : list of DataFrame
        nilearn's 15 confounds, with one row for each sample.
    phenotypes : DataFrame
        ``participant_id``, ``Age``, ``AgeGroup``, ``Child_Adult``, ``Gender`` and ``Handedness``.
    t_r : float
        Seconds between samples.
    """

    data: list[FloatArray]
    spaces: list[ImageSpace]
    confounds: list[pd.DataFrame]
    phenotypes: pd.DataFrame
    t_r: float = 2.0

    def __repr__(self) -> str:
        return f"DevelopmentData({len(self.data)} subjects)"

    @property
    def coords(self) -> list[FloatArray]:
        """Each subject's voxels in MNI millimetres, of shape (n_voxels, 3)."""
        return [space.coords for space in self.spaces]

    @property
    def subject_ids(self) -> list[str]:
        """Such as ``"sub-pixar123"``."""
        return list(self.phenotypes["participant_id"])

    @property
    def groups(self) -> list[str]:
        """``"child"`` or ``"adult"``."""
        return list(self.phenotypes["Child_Adult"])


def load_development_fmri(
    n_adults: int = 10,
    n_children: int = 10,
    *,
    clean: bool = True,
    data_dir: PathLike | None = None,
    cache_dir: PathLike | None = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> DevelopmentData:
    """Load the recordings of Richardson et al. (2018) through nilearn.

    Each has 168 volumes at 4 mm, taken during the film *Partly Cloudy*. nilearn downloads the
    files that `data_dir` lacks. Voxels are those of the MNI152 brain mask, less any that is
    constant, whose mean is under 10 % of the median mean, or whose SD in a quarter of the run is
    under 1 % of that quarter's median SD.

    Parameters
    ----------
    n_adults : int, default 10
        How many of the 33 adults to load. They come first.
    n_children : int, default 10
        How many of the 122 children to load.
    clean : bool, default True
        Regress out the mean, a linear trend and nilearn's 15 confounds (missing values count as 0).
        For :func:`held_out_reconstruction`, pass False and give it the confounds, so that it cleans
        its segments apart.
    data_dir : path, optional
        nilearn's data folder.
    cache_dir : path, optional
        Where to keep each preprocessed subject; by default ``neurobasis`` beside the recordings. An
        entry is keyed on the settings and the files' contents, and is rebuilt if damaged.
    n_jobs : int, optional
        The number of workers, as in joblib. Results do not depend on it.
    progress : bool, default True
        Whether long work shows a progress bar, on a terminal or in a notebook.

    Returns
    -------
    DevelopmentData
        The recordings, with their voxels, confounds and phenotypes.
    """
    from nilearn.datasets import fetch_development_fmri

    check_choice("clean", clean, (True, False))
    counts = {
        "adult": check_integer("n_adults", n_adults, minimum=0, maximum=33),
        "child": check_integer("n_children", n_children, minimum=0, maximum=122),
    }
    if not any(counts.values()):
        raise ValueError("n_adults and n_children are both 0; ask for at least one subject.")
    files, tables = [], []
    for group, n in counts.items():
        if n:
            found = fetch_development_fmri(n, data_dir=data_dir, age_group=group, verbose=0)
            order = np.argsort(found.phenotypic["participant_id"].to_numpy())
            files += [
                (Path(found.func[i]).absolute(), Path(found.confounds[i]).absolute()) for i in order
            ]
            tables.append(found.phenotypic.iloc[order])
    cache = files[0][0].parent / "neurobasis" if cache_dir is None else Path(cache_dir).expanduser()
    task = partial(_cached_subject, cache.absolute(), bool(clean))
    subjects = parallel_map(task, files, n_jobs=n_jobs, progress=progress, description="Subjects")
    data, spaces, confounds = map(list, zip(*subjects, strict=True))
    return DevelopmentData(data, spaces, confounds, pd.concat(tables, ignore_index=True))


def _cached_subject(cache: Path, clean: bool, files: tuple[Path, Path]) -> tuple[Any, ...]:
    digest = hashlib.sha256(repr((_RECIPE, clean)).encode())
    for file in files:
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    key = digest.hexdigest()
    path = cache / f"{files[0].name.partition('_')[0]}_{key[:16]}.zip"
    with suppress(ArchiveError, OSError):
        if isinstance(stored := load(path), dict) and stored.get("key") == key:
            return tuple(stored["subject"])
    subject = _preprocess(*files, clean)
    try:
        save({"key": key, "subject": subject}, path)
    except OSError as error:
        warnings.warn(f"Nothing is cached; give another cache_dir. {error}", stacklevel=2)
    return subject


def _preprocess(bold: Path, table: Path, clean: bool) -> tuple[Any, ...]:
    masked = read_images(bold, mask="mni152", name=bold.name)
    keep = _usable(masked.data)
    mask = masked.space.mask.copy()
    mask[masked.space.mask] = keep
    data = np.ascontiguousarray(masked.data[:, keep])
    confounds = read_table(table).reset_index(drop=True).fillna(0.0)
    if len(confounds) != len(data):
        raise ValueError(
            f"{table} has {len(confounds)} rows for {len(data)} volumes. Delete it and its source, "
            "so that nilearn fetches them again."
        )
    if clean:
        clean_runs(data, confounds=confounds, detrend=True, out=data)
    return data, ImageSpace(mask, masked.space.affine, masked.space.code), confounds


def _usable(data: FloatArray) -> BoolArray:
    means = data.mean(axis=0, dtype=np.float64)
    keep = (np.ptp(data, axis=0) > 0) & (means >= 0.1 * np.median(means))
    for quarter in np.array_split(data, 4):
        spreads = quarter.std(axis=0, dtype=np.float64)
        keep &= spreads >= 0.01 * np.median(spreads)
    return np.asarray(keep)
