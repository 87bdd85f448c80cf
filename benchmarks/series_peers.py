"""Other detectors for time series. Each returns a causal score for every row of a matrix."""

from functools import partial

import krcf
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from river import anomaly, preprocessing
from sklearn.cluster import MiniBatchKMeans
from sklearn.decomposition import PCA

from benchmarks.measure import convert_to_dicts

_INITIAL_ROW_COUNT = 256
#: A batch model is fitted on at most this many of the latest rows, and scores at most this many before the next fit.
_MAX_TRAINING_ROW_COUNT = 10_000
_MAX_BLOCK_SIZE = 4096


def _score_in_blocks(rows, window_size, score_block):
    """Refit on standardized sliding windows before each block, and score the block with `score_block`."""
    padded = np.pad(rows, [(window_size - 1, 0), (0, 0)], "edge")
    windows = sliding_window_view(padded, window_size, axis=0)
    scores = np.zeros(len(rows))
    start = _INITIAL_ROW_COUNT
    while start < len(rows):
        stop = start + min(start // 2, _MAX_BLOCK_SIZE)
        past = slice(max(0, start - _MAX_TRAINING_ROW_COUNT), start)
        mean = rows[past].mean(axis=0)[:, None]
        scale = rows[past].std(axis=0)[:, None] + 1e-3 * np.abs(mean) + 1e-6
        training, block = (
            ((each - mean) / scale).reshape(len(each), -1) for each in (windows[past], windows[start:stop])
        )
        scores[start:stop] = score_block(training, block)
        start = stop
    return scores


def _compute_pca_errors(training, block):
    """Return the squared distance from the principal subspace that explains 90% of the variance."""
    if not training.any():
        return np.square(block).sum(axis=1)
    pca = PCA(0.9, svd_solver="covariance_eigh").fit(training)
    if pca.n_components_ == training.shape[1]:
        return np.square(block).sum(axis=1)
    return np.square(block - pca.inverse_transform(pca.transform(block))).sum(axis=1)


def _compute_kmeans_distances(training, block):
    return MiniBatchKMeans(16, n_init=1, max_iter=3, random_state=0).fit(training).transform(block).min(axis=1)


def _score_half_space_trees(rows, window_size):
    model = preprocessing.MinMaxScaler() | anomaly.HalfSpaceTrees(window_size=window_size, seed=0)
    scores = []
    for x in convert_to_dicts(rows):
        scores.append(model.score_one(x))
        model.learn_one(x)
    return np.array(scores)


def _score_random_cut_forest(rows, shingle_size):
    options = {"dimensions": rows.shape[1], "shingle_size": shingle_size, "num_trees": 30, "random_seed": 0}
    forest = krcf.RandomCutForest(options)
    initial_rows = rows[:_INITIAL_ROW_COUNT]
    scale = initial_rows.std(axis=0) + 0.01 * np.abs(rows).max(axis=0) + 1e-9
    scores = []
    for point in ((rows - initial_rows.mean(axis=0)) / scale).tolist():
        scores.append(forest.score(point))
        forest.update(point)
    return np.array(scores)


#: The settings of each peer, of which the tables show the best.
PEERS = {
    "PCA": [partial(_score_in_blocks, window_size=size, score_block=_compute_pca_errors) for size in (1, 4)],
    "k-means on windows": [
        partial(_score_in_blocks, window_size=size, score_block=_compute_kmeans_distances) for size in (1, 4)
    ],
    "HalfSpaceTrees": [partial(_score_half_space_trees, window_size=size) for size in (250, 2000)],
    "Random Cut Forest": [partial(_score_random_cut_forest, shingle_size=size) for size in (1, 4)],
}
