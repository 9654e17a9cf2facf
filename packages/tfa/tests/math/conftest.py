"""A slow, dense reference for the model, whose derivatives come from SymPy.

It follows the published formulas and imports nothing from the package. X is (T, V), and the
parameters are a table (K, M, n): each component's centre, log width and, in a mixture, logit.
"""

from functools import cache, cached_property

import numpy as np
import pytest
import sympy as sp


def compiled(expression, variables, constants=()):
    """Return a function for the value (...), gradient (n, ...) and Hessian (n, n, ...)."""
    n = len(variables)
    first = [expression.diff(v) for v in variables]
    second = [f.diff(v) for f in first for v in variables]
    function = sp.lambdify([*variables, *constants], [expression, *first, *second], cse=True)

    def evaluate(*arguments):
        terms = np.array(np.broadcast_arrays(*function(*arguments), *arguments), dtype=float)
        shape = terms.shape[1:]
        return terms[0], terms[1 : n + 1], terms[n + 1 : 1 + n + n * n].reshape(n, n, *shape)

    return evaluate


@cache
def profile(kernel, d):
    center, point, log_width = sp.symbols(f"c:{d}"), sp.symbols(f"r:{d}"), sp.Symbol("l")
    z = sum((r - c) ** 2 for r, c in zip(point, center, strict=True)) / sp.exp(log_width)
    tip = sp.Rational(1, 10)
    expression = {
        "rbf": sp.exp(-z),
        "laplace": sp.exp(tip - sp.sqrt(z + tip**2)),
        "mexican_hat": (1 - 2 * z / d) * sp.exp(-z),
    }[kernel]
    return compiled(expression, [*center, log_width], point)


@cache
def softmax(m, index):
    logits = sp.symbols(f"a:{m}")
    return compiled(sp.exp(logits[index]) / sum(map(sp.exp, logits)), logits)


@cache
def loss_terms(name):
    q = sp.Symbol("q")
    expression = {
        "linear": q,
        "soft_l1": 2 * (sp.sqrt(1 + q) - 1),
        "huber": sp.Piecewise((q, q <= 1), (2 * sp.sqrt(q) - 1, True)),
        "cauchy": sp.log(1 + q),
        "arctan": sp.atan(q),
    }[name]
    return compiled(expression, [q])


def rho(name, q):
    with np.errstate(divide="ignore"):  # Huber's other branch, at q = 0
        value, first, second = loss_terms(name)(np.asarray(q, dtype=float))
    return value, first[0], second[0, 0]


@cache
def prior_distances(d):
    """The squared distances of a centre, a width and a logit from their prior means."""
    c, mean = sp.Matrix(sp.symbols(f"c:{d}")), sp.Matrix(sp.symbols(f"m:{d}"))
    precision = sp.Matrix(d, d, sp.symbols(f"p:{d * d}"))
    x, first, mu, variance = sp.symbols("x first mu variance")
    return (
        compiled(((c - mean).T * precision * (c - mean))[0], [*c], [*mean, *precision]),
        compiled((sp.exp(x) - mu) ** 2 / variance, [x], [mu, variance]),
        compiled((x - first - mu) ** 2 / variance, [x, first], [mu, variance]),
    )


class Dense:
    """Φ = ½ Σ ρ(E²) + ½ β ‖W‖² + prior at the closed-form W, with every Jacobian written out.

    ``prior`` holds the arguments of a FactorPrior, each with one entry per component.
    """

    def __init__(self, X, coords, table, kernel, loss="linear", ridge=0.0, prior=None):
        self.X, self.table, self.loss, self.ridge, self.prior = X, table, loss, ridge, prior
        (k, m, n), (v, d) = table.shape, coords.shape
        self.index = index = np.arange(table.size).reshape(table.shape)
        self.fields = np.zeros((k, v))
        self.first = np.zeros((table.size, v))
        self.owner, self.d = np.repeat(np.arange(k), m * n), d
        for i, j in np.ndindex(k, m):
            own, logits = index[i, j, : d + 1], index[i, :, -1]
            phi, dphi, _ = profile(kernel, d)(*table[i, j, : d + 1], *coords.T)
            pi, dpi, _ = softmax(m, j)(*table[i, :, -1])
            self.fields[i] += pi * phi
            self.first[own] += pi * dphi
            self.first[logits] += dpi[:, None] * phi
        stacked = np.vstack([self.fields.T, np.sqrt(ridge) * np.eye(k)])
        self.condition = np.linalg.cond(stacked) ** 2
        self.weights = np.linalg.lstsq(stacked, np.vstack([X.T, np.zeros((k, len(X)))]))[0]
        self.residuals = X - self.weights.T @ self.fields
        self.rho, self.slope, _ = rho(loss, self.residuals**2)

    @cached_property
    def jacobians(self):
        """The reconstruction's derivatives by θ, (TV, P), and by W, (TV, KT)."""
        by_theta = np.einsum("pt,pv->tvp", self.weights[self.owner], self.first)
        by_weights = np.einsum("kv,st->tvks", self.fields, np.eye(len(self.X)))
        return by_theta.reshape(self.X.size, -1), by_weights.reshape(self.X.size, -1)

    def _blocks(self, psi):
        """The blocks θθ, θW and WW of the joint curvature; θW is exact given the residuals."""
        a, b = self.jacobians
        mixed = np.zeros((self.table.size, *self.weights.shape))
        mixed[np.arange(self.table.size), self.owner] = self.first @ psi.T
        normal = b.T @ b + self.ridge * np.eye(self.weights.size)
        return a.T @ a, a.T @ b - mixed.reshape(self.table.size, -1), normal

    @cached_property
    def penalty(self):
        size, d, prior, index = self.table.size, self.d, self.prior, self.index
        value, gradient, hessian = 0.0, np.zeros(size), np.zeros((size, size))
        if prior is None:
            return value, gradient, hessian
        kappa, (center, width, logit) = prior["strength"] / 2, prior_distances(d)
        for i, j in np.ndindex(self.table.shape[:2]):
            precision = np.linalg.inv(prior["center_covariance"][i, j]).ravel()
            terms = [
                (center, index[i, j, :d], [*prior["centers"][i, j], *precision]),
                (width, index[i, j, [d]], [prior["widths"][i, j], prior["width_variance"][i, j]]),
            ]
            if j:
                odds = np.log(prior["proportions"][i, j] / prior["proportions"][i, 0])
                terms.append((logit, index[i, [j, 0], -1], [odds, prior["logit_variance"][i, j]]))
            for function, at, constants in terms:
                q, dq, ddq = (kappa * x for x in function(*self.table.flat[at], *constants))
                if function is width:  # Gauss–Newton leaves out the logarithm's own bend
                    ddq = ddq - dq
                level, slope, _ = rho(self.loss, q)
                value += level / 2
                gradient[at] += slope * dq / 2
                hessian[np.ix_(at, at)] += slope * ddq / 2
        return value, gradient, hessian

    @property
    def value(self):
        return (self.rho.sum() + self.ridge * (self.weights**2).sum()) / 2 + self.penalty[0]

    @property
    def gradient(self):
        """The total derivative. W follows θ so as to keep solving its normal equations."""
        (a, b), psi = self.jacobians, (self.slope * self.residuals).ravel()
        _, mixed, normal = self._blocks(self.residuals)
        by_weights = self.ridge * self.weights.ravel() - psi @ b
        return -psi @ a - mixed @ np.linalg.solve(normal, by_weights) + self.penalty[1]

    def curvature(self):
        """The Gauss–Newton matrix of least squares, as a Schur complement, and of the prior."""
        theta, mixed, normal = self._blocks(0 * self.residuals)
        return theta - mixed @ np.linalg.solve(normal, mixed.T) + self.penalty[2]


@pytest.fixture(scope="session")
def dense():
    return Dense
