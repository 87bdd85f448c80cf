"""Ranking metrics for anomaly scores."""

import numpy as np
from numpy import ndarray


def compute_ranking_metrics(scores: ndarray, is_anomaly: ndarray) -> dict[str, float]:
    """Return the ROC-AUC and the average precision of `scores`. `is_anomaly` must include both classes."""
    order = np.argsort(-scores, kind="stable")
    tie_ends = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)
    predicted_positives = np.append(0, tie_ends + 1)
    true_positives = np.append(0, is_anomaly[order].cumsum()[tie_ends])
    false_positives = predicted_positives - true_positives
    recall = true_positives / true_positives[-1]
    return {
        "roc_auc": float(np.trapezoid(recall, false_positives / false_positives[-1])),
        "average_precision": float(np.diff(recall) @ (true_positives[1:] / predicted_positives[1:])),
    }
