"""Fits the combiner's weights: logistic regression with a Gaussian prior, in which unlabelled records are negatives."""

import numpy as np
from numpy import ndarray
from scipy.special import expit

#: The precision of the prior around each prior weight. The intercept is almost free.
PRIOR_PRECISION = 2.0
_INTERCEPT_PRECISION = 1e-3
_MAX_ITERATION_COUNT = 15
_TOLERANCE = 1e-3


def fit_weights(inputs: ndarray, labels: ndarray, prior: ndarray) -> ndarray:
    """Return the maximum a posteriori weights, by damped Newton steps. The last input is 1, for the intercept."""
    is_used = inputs.any(axis=0)
    inputs, mean = inputs[:, is_used], prior[is_used]
    mean[-1] = np.log(labels.mean()) - np.quantile(inputs @ mean, 1 - labels.mean())
    precision = np.append(np.full(len(mean) - 1, PRIOR_PRECISION), _INTERCEPT_PRECISION)
    signs = np.where(labels, -1.0, 1.0)

    def compute_loss(weights: ndarray) -> float:
        return float(np.logaddexp(0, signs * (inputs @ weights)).sum() + precision @ (weights - mean) ** 2 / 2)

    weights, loss = mean, compute_loss(mean)
    for _ in range(_MAX_ITERATION_COUNT):
        probabilities = expit(inputs @ weights)
        gradient = inputs.T @ (probabilities - labels) + precision * (weights - mean)
        hessian = (inputs.T * (probabilities * (1 - probabilities))) @ inputs + np.diag(precision)
        step = np.linalg.solve(hessian, gradient)
        while (new_loss := compute_loss(weights - step)) > loss and np.abs(step).max() > _TOLERANCE:
            step /= 2
        weights, loss = weights - step, new_loss
        if np.abs(step).max() <= _TOLERANCE:
            break
    fitted = prior.copy()
    fitted[is_used] = weights
    return fitted
