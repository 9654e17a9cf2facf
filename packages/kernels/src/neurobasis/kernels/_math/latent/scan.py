"""Starting values: a scan of the lags across their bounds, then loadings by regression.

Each response's data are reduced to their leading time courses on one even axis, which holds all
runs with room between them. A lag is scored by the squared cross-covariance of those time courses
with the ones placed before; one FFT gives that for every lag.
"""

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from scipy import fft, sparse

from neurobasis.core.typing import FloatArray
from neurobasis.kernels._families import Kernel
from neurobasis.kernels._families.base import ComplexArray
from neurobasis.kernels._math.coordinates import best_peaks

from .groups import Group, seen_means
from .slots import Slots
from .tuning import TUNING


class Scan:
    """Finds starts for one model. The features are centred in each run, and divided by `scales`.

    `latents` are (times, values) by run, where they are known.
    """

    def __init__(
        self,
        groups: Mapping[Hashable, Sequence[Group]],
        slots: Slots,
        scales: FloatArray,
        n_factors: int,
        step: float,
        rng: np.random.Generator,
        latents: Mapping[Hashable, tuple[FloatArray, FloatArray]] | None = None,
    ) -> None:
        self.slots = slots
        self.K = n_factors
        self.step = step
        self.rng = rng
        self.scale = scales
        self.groups = [group for own in groups.values() for group in own]
        self.values = []
        for g in self.groups:
            values = g.values / scales[g.features]
            values -= values.mean(axis=0) if g.seen is None else seen_means(values, g.seen > 0)
            self.values.append(values if g.seen is None else values * (g.seen > 0))

        # Lay the runs on one axis, too far apart for any response to reach the next.
        room = 2 * max(np.abs(slot.space.response.support_envelope()).max() for slot in slots)
        self.origins = {}
        end = step
        for run, own in groups.items():
            self.origins[run] = min(g.times[0] for g in own) - end
            end = max(g.times[-1] for g in own) - self.origins[run] + room + 2 * step
        self.size = fft.next_fast_len(int(end / step) + 1 + n_factors, real=True)
        self.omega = 2 * np.pi * fft.rfftfreq(self.size, step)

        # Put known latents on that axis too.
        self.known = None
        if latents is not None:
            self.known = np.zeros((self.size, n_factors))
            for run, own in groups.items():
                axis = self.origins[run] + step * np.arange(self.size)
                near = axis >= min(g.times[0] for g in own) - room / 2 - step
                near &= axis <= max(g.times[-1] for g in own) + room / 2 + step
                for k, column in enumerate(latents[run][1].T):
                    self.known[near, k] = np.interp(axis[near], latents[run][0], column)
        #: By slot: the spectra of the leading time courses, and the variances of a few more.
        self.spectra, self.variances = zip(*map(self._reduced, range(len(slots))), strict=True)

    def _place(self, group: Group) -> FloatArray:
        result: FloatArray = (group.times - self.origins[group.run]) / self.step
        return result

    def _resampler(self, group: Group) -> sparse.csc_array:
        """Return the sparse map that averages or interpolates a group's rows onto the axis."""
        place = self._place(group)
        reach = max(1.0, float(np.median(np.diff(place)))) if len(place) > 1 else 1.0
        nodes = np.floor(place)[:, None] + np.arange(-int(reach), int(reach) + 2)
        weights = np.maximum(1 - np.abs(nodes - place[:, None]) / reach, 0).ravel()
        index = nodes.astype(np.intp).ravel() % self.size
        weights /= np.maximum(np.bincount(index, weights, self.size), 1)[index]
        pointers = np.arange(len(place) + 1) * nodes.shape[1]
        return sparse.csc_array((weights, index, pointers), (self.size, len(place)))

    def _reduced(self, slot: int) -> tuple[ComplexArray, FloatArray]:
        """Return a slot's leading spectra and principal variances, by subspace iteration."""
        pairs = zip(self.groups, self.values, strict=True)
        own = [(g.features, self._resampler(g), x) for g, x in pairs if g.slot == slot]
        weights = self.rng.standard_normal((len(self.scale), self.K + 5))
        for _ in range(3):
            courses = np.linalg.qr(sum(T @ (x @ weights[f]) for f, T, x in own))[0]
            weights = np.zeros((len(self.scale), courses.shape[1]))
            for features, T, x in own:
                weights[features] += x.T @ (T.T @ courses)
        values, vectors = np.linalg.eigh(weights.T @ weights)
        leading = courses @ (vectors * np.sqrt(np.maximum(values, 0)))[:, ::-1][:, : self.K]
        return fft.rfft(leading / (np.linalg.norm(leading) or 1), axis=0), values[::-1]

    def _aligned(self, slot: int, kernel: Kernel) -> ComplexArray:
        """Undo the phase of a response, at the frequencies that it lets through."""
        gain = kernel.transfer(self.omega)[0]
        phase = gain.conj() / (np.abs(gain) + 0.05 * np.abs(gain).max())
        aligned: ComplexArray = self.spectra[slot] * phase[:, None]
        return aligned

    def _leading(self, spectra: Sequence[ComplexArray]) -> ComplexArray:
        joined = np.hstack(spectra)
        vectors = np.linalg.eigh((joined.conj().T @ joined).real)[1]
        leading: ComplexArray = joined @ vectors[:, ::-1][:, : self.K]
        return leading

    def n_factors(self) -> int:
        """Guess the number of factors: where a slot's principal variances fall most steeply.

        This is the eigenvalue ratio of Ahn and Horenstein (2013).
        """
        steepest, guess = TUNING.least_fall, 1
        for variances in self.variances:
            variances = variances[variances > 1e-9 * variances[0]]
            for k in range(1, len(variances)):
                fall = variances[k - 1] / variances[k]
                # A fall among the lesser variances tells only of unequal noise.
                if fall > steepest and variances[k - 1] > variances.mean() / 2:
                    steepest, guess = fall, k
        return min(guess, self.K)

    def time_scale(self) -> float:
        """Guess the latent's length scale: the delay at which the briskest slot half forgets."""
        scales = []
        for slot, spectra in enumerate(self.spectra):
            covariance = fft.irfft(np.abs(spectra[:, 0]) ** 2, self.size)
            # White noise no longer counts after one sample.
            steps = [np.diff(self._place(group)) for group in self.groups if group.slot == slot]
            first = math.ceil(np.median(np.concatenate(steps))) if any(map(len, steps)) else 1
            later = covariance[first : self.size // 2]
            if len(later) and covariance[0] > 0:
                scales.append((first + int(np.argmax(later < later[0] / 2))) * self.step)
        return min(scales, default=self.step)

    def thetas(self) -> list[FloatArray]:
        """Return the best start for θ, and rivals where the scan has several good peaks."""
        slots = self.slots
        theta = self.slots.start.copy()
        if not slots.lags:
            return [theta]
        kernels = slots.kernels(theta)

        # The reference is the known latent, or else the modalities whose lag is fixed.
        pending = list(slots.lags)
        slack = (0.0, 0.0)
        placed = [self._aligned(i, k) for i, k in enumerate(kernels) if i not in slots.lags]
        if self.known is not None:
            placed = [fft.rfft(self.known / (np.linalg.norm(self.known) or 1), axis=0)]
        elif not placed:  # the first lag stands in for a fixed one, and may move later
            first = slots.lags[pending[0]]
            leader = pending.pop(0)
            placed = [self._aligned(leader, kernels[leader])]
            slack = theta[first] - slots.upper[first], theta[first] - slots.lower[first]

        # Move each other lag to where it best matches the reference, which it then joins.
        rivals = []
        for slot in pending:
            at = slots.lags[slot]
            reference = self._leading(placed)
            low = slots.lower[at] + slack[0]
            high = slots.upper[at] + slack[1]
            least, most = np.rint((np.array([low, high]) - theta[at]) / self.step)
            shifts = np.arange(least, most + 1)
            scores = np.zeros(len(shifts))
            for own in self._aligned(slot, kernels[slot]).T:
                cross = fft.irfft(own[:, None] * reference.conj(), self.size, axis=0)
                scores += np.sum(cross[shifts.astype(np.intp) % self.size] ** 2, axis=1)
            if scores.max() > 1e-12:  # else it shares no time with what was placed
                best, *others = best_peaks(scores, 3)
                lags = theta[at] + shifts * self.step
                rivals += [(scores[i] / scores[best], at, lags[i]) for i in others]
                theta[at] = lags[best]
            moved = kernels[slot].replace(lag=theta[at])
            placed = [reference, self._aligned(slot, moved)]

        # A rival start differs from the best in one lag.
        starts = [theta]
        for share, at, lag in sorted(rivals, reverse=True)[: TUNING.most_rivals]:
            if share >= TUNING.rival_share:
                starts.append(np.where(np.arange(len(theta)) == at, lag, theta))
        return [self._inside(start, shift=slack != (0, 0)) for start in starts]

    def _inside(self, theta: FloatArray, shift: bool) -> FloatArray:
        """Bring θ within its bounds, centring the lags there if they can move together."""
        slots = self.slots
        lags = list(self.slots.lags.values())
        if shift:
            theta[lags] += (
                np.max((slots.lower - theta)[lags]) + np.min((slots.upper - theta)[lags])
            ) / 2
        return np.clip(theta, slots.lower, slots.upper)

    def loadings(self, theta: FloatArray, K: int) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return loadings for a latent of unit variance, residual variances, and that latent."""
        kernels = self.slots.kernels(theta)
        Z = self.known
        if Z is None:
            aligned = [self._aligned(i, kernel) for i, kernel in enumerate(kernels)]
            leading = self._leading(aligned)[:, :K]
            # A factor that starts at zero would stay there.
            Z = 1e-4 / np.sqrt(self.size) * self.rng.standard_normal((self.size, K))
            Z[:, : leading.shape[1]] += fft.irfft(leading, self.size, axis=0)
            filled = np.unique(np.concatenate([self._place(g).astype(int) for g in self.groups]))
            Z /= np.sqrt(np.mean(Z[filled] ** 2, axis=0))

        # Filter the latent by each response, and regress every feature on its filtered latent.
        spectrum = fft.rfft(Z, axis=0)
        F = len(self.scale)
        filtered = [
            fft.irfft(spectrum * k.transfer(self.omega).T, self.size, axis=0) for k in kernels
        ]
        gram = np.zeros((F, K, K))
        cross = np.zeros((F, K))
        squares = np.zeros(F)
        counts = np.zeros(F)
        for group, x in zip(self.groups, self.values, strict=True):
            axis = np.arange(self.size)
            place = self._place(group)
            f = group.features
            y = np.stack([np.interp(place, axis, column) for column in filtered[group.slot].T], 1)
            seen = np.ones((len(x), 1)) if group.seen is None else group.seen > 0
            gram[f] += (seen.T @ (y[:, :, None] * y[:, None]).reshape(len(y), -1)).reshape(-1, K, K)
            cross[f] += x.T @ y
            squares[f] += np.sum(x**2, axis=0)
            counts[f] += seen.sum(axis=0)
        ridge = 1e-3 * np.einsum("fkk->f", gram) / K + np.finfo(float).tiny
        W = np.linalg.solve(gram + ridge[:, None, None] * np.eye(K), cross[:, :, None])[:, :, 0]
        left = np.maximum(squares - np.sum(W * cross, axis=1), 0.02 * squares)
        variances = left / np.maximum(counts, 1)
        return W * self.scale[:, None], variances * self.scale**2, Z
