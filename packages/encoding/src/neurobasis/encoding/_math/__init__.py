"""The mathematics of banded ridge regression, written once against the array API.

There are two entries: `ridge.fit_ridge` and `evaluation.evaluate_ridge`. Both take what
`settings` defines and return a typed result. Beneath them:

- `blocks` chooses the primal or the dual form, and divides the responses;
- `averaging` fits a block by default, on a design from `whitening`;
- or `exhaustive` cross-validates every candidate, with the Cholesky `factors` of each fold;
- `splits` standardises one training set, and `workspace` holds the device and the cache.

Inside, responses are rows, so that a subset of them is cheap to gather.
"""
