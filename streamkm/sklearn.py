"""scikit-learn adapters for streamkm's clusterers. They require the `sklearn` extra."""

from typing import Any, Self

import numpy as np
from numpy import ndarray
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.metrics import euclidean_distances
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from streamkm.cluster.batch.global_kmeans import global_kmeans
from streamkm.cluster.batch.kmeans import kmeans
from streamkm.cluster.batch.lloyd import Clustering, build_clustering
from streamkm.cluster.batch.points import Points, check_count, count_distinct_rows, read_points
from streamkm.cluster.batch.sparse import SparsePoints, is_sparse
from streamkm.cluster.online import minibatch
from streamkm.errors import InputError
from streamkm.kernels.distance import compute_pairwise_squared_distances
from streamkm.kernels.nearest import assign_labels

#: Larger inputs are not deduplicated, because sorting their rows would cost as much as clustering them.
_MAX_DEDUPLICATED_ROWS = 1000
#: A sparse matrix with at most this many elements, including zeros, is converted to a dense array.
_MAX_DENSIFIED_SIZE = 100_000

AnyPoints = Points | SparsePoints


class _BaseKMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """Input validation, and the methods that need only `cluster_centers_`."""

    n_clusters: int

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validate_points(self, X: Any, sample_weight: Any = None, reset: bool = False) -> AnyPoints:
        if not reset:
            check_is_fitted(self)
        X = validate_data(self, X, reset=reset, accept_sparse="csr", dtype=[np.float64, np.float32])
        if is_sparse(X) and X.shape[0] * X.shape[1] > _MAX_DENSIFIED_SIZE:
            return SparsePoints.from_matrix(X, sample_weight)
        return read_points(X, sample_weight)

    def _validate_n_clusters(self, points: AnyPoints) -> int:
        """Return `n_clusters`, capped at the number of distinct rows if `points` is dense.

        As in scikit-learn, fewer rows than `n_clusters` is an error, but fewer distinct rows is not.
        """
        check_count(self.n_clusters, "n_clusters")
        if len(points) < self.n_clusters:
            raise InputError(f"n_samples={len(points)} should be >= n_clusters={self.n_clusters}")
        return count_distinct_rows(points, self.n_clusters) if isinstance(points, Points) else self.n_clusters

    def _set_fitted_attributes(self, result: Clustering, points: AnyPoints) -> Self:
        """Store `result`. If it has fewer than `n_clusters` centers, they are repeated."""
        self.cluster_centers_ = result.centers[np.arange(self.n_clusters) % len(result.centers)]
        self.inertia_ = result.inertia
        # On a small input, `result.labels` may refer to the deduplicated rows.
        is_small = len(points) <= _MAX_DEDUPLICATED_ROWS
        self.labels_ = _compute_clustering(points, result.centers).labels if is_small else result.labels
        self.n_iter_ = max(1, result.n_iter)
        self._n_features_out = self.n_clusters
        return self

    def predict(self, X: Any) -> ndarray:
        """Return the index of the nearest center for each row.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to assign.

        Examples
        --------
        >>> model = KMeans(n_clusters=2, init=[[0.0], [9.0]]).fit([[0], [2], [10], [12]])
        >>> model.predict([[9], [3]]).tolist()
        [1, 0]
        """
        points = self._validate_points(X)
        centers = self.cluster_centers_
        return (
            assign_labels(points.rows, centers)
            if isinstance(points, Points)
            else points.build_clustering(centers).labels
        )

    def transform(self, X: Any) -> ndarray:
        """Return the Euclidean distance from each row to each center, with shape (n_samples, n_clusters).

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to transform.

        Examples
        --------
        >>> model = KMeans(n_clusters=2, init=[[0.0], [9.0]]).fit([[0], [2], [10], [12]])
        >>> model.transform([[3]]).tolist()
        [[2.0, 8.0]]
        """
        points = self._validate_points(X)
        if isinstance(points, Points):
            return np.sqrt(compute_pairwise_squared_distances(points.rows, self.cluster_centers_))
        return np.asarray(euclidean_distances(points.matrix, self.cluster_centers_))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the negated inertia of `X`, so that a higher score is better.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to score.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row. None gives each row a weight of 1.

        Examples
        --------
        >>> model = KMeans(n_clusters=2, random_state=0).fit([[0], [2], [10], [12]])
        >>> model.score([[3], [11]])
        -4.0
        """
        return -_compute_clustering(self._validate_points(X, sample_weight), self.cluster_centers_).inertia


def _compute_clustering(points: AnyPoints, centers: ndarray) -> Clustering:
    """Return the labels and the inertia of `points` for fixed `centers`."""
    if isinstance(points, Points):
        return build_clustering(points, centers, assign_labels(points.rows, centers))
    return points.build_clustering(centers)


def _get_matrix(points: AnyPoints) -> Any:
    return points.rows if isinstance(points, Points) else points.matrix


def _deduplicate_points(points: AnyPoints) -> AnyPoints:
    """Return the sorted distinct rows of small dense `points`, with summed weights. Return other input unchanged.

    A fit on the result does not depend on the row order, and an integer weight is equivalent to repeating a row.
    """
    if len(points) > _MAX_DEDUPLICATED_ROWS or not isinstance(points, Points):
        return points
    rows, inverse = np.unique(points.take(points.weights > 0), axis=0, return_inverse=True)
    return Points(rows, np.bincount(inverse, points.weights[points.weights > 0]))


def _derive_seed(random_state: Any) -> int:
    return random_state if isinstance(random_state, int) else int(check_random_state(random_state).randint(2**31))


class KMeans(_BaseKMeans):
    """K-means by Lloyd's algorithm: `streamkm.kmeans` with the interface of `sklearn.cluster.KMeans`.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters.
    init : {"k-means++", "random", "kdtree"}, array-like or callable, default="k-means++"
        The initialization method, the initial centers, or a function of `(X, n_clusters, random_state)` that
        returns them.
    n_init : int or "auto", default="auto"
        The number of runs, of which the one with the lowest inertia is kept. "auto" is 10 for `init="random"`, and
        otherwise 1.
    max_iter : int, default=300
        The maximum number of iterations in a run.
    tol : float, default=1e-4
        A run stops when the sum of the squared center shifts is at most `tol` times the mean feature variance.
    random_state : int, RandomState or None, default=None
        The seed of the initialization.
    verbose, copy_x, algorithm
        Ignored. They are accepted for compatibility with scikit-learn.

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, n_iter_
        As in scikit-learn.

    References
    ----------
    .. [1] S. P. Lloyd, "Least squares quantization in PCM", IEEE Transactions on Information Theory 28(2), 1982.
    .. [2] D. Arthur and S. Vassilvitskii, "k-means++: the advantages of careful seeding", SODA, 2007.

    Examples
    --------
    >>> model = KMeans(n_clusters=2, random_state=0).fit([[0], [2], [10], [12]])
    >>> sorted(model.cluster_centers_.tolist())
    [[1.0], [11.0]]
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
    ) -> None:
        self.verbose = verbose
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Compute the clustering, and return the estimator.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row. None gives each row a weight of 1.

        Examples
        --------
        >>> KMeans(n_clusters=1).fit([[0], [4]], sample_weight=[1, 3]).cluster_centers_.tolist()
        [[3.0]]
        """
        points = self._validate_points(X, sample_weight, reset=True)
        n_init: Any = self.n_init if self.n_init != "auto" else 10 if str(self.init) == "random" else 1
        init = (
            self.init(X, self.n_clusters, check_random_state(self.random_state)) if callable(self.init) else self.init
        )
        unique_points = _deduplicate_points(points)
        k = self._validate_n_clusters(points)
        seed = _derive_seed(self.random_state)
        matrix = _get_matrix(unique_points)
        result = kmeans(matrix, k, init, n_init, self.max_iter, self.tol, unique_points.weights, seed)
        return self._set_fitted_attributes(result, points)


class GlobalKMeans(_BaseKMeans):
    """Deterministic k-means that adds one center at a time: `streamkm.global_kmeans` as a scikit-learn estimator.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters.
    method : {"auto", "exact", "fast", "kdtree"}, default="auto"
        How the initial position of each added center is chosen. See `streamkm.global_kmeans`.

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, n_iter_
        As in `sklearn.cluster.KMeans`.
    inertias_ : ndarray
        The inertia for each number of clusters from 1 to `n_clusters`.

    References
    ----------
    .. [1] A. Likas, N. Vlassis and J. J. Verbeek, "The global k-means clustering algorithm", Pattern Recognition
       36(2), 2003.

    Examples
    --------
    >>> GlobalKMeans(n_clusters=3).fit([[0], [1], [10], [11]]).inertias_.tolist()
    [101.0, 1.0, 0.5]
    """

    def __init__(self, n_clusters: int = 8, *, method: str = "auto") -> None:
        self.n_clusters = n_clusters
        self.method = method

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Compute the clustering, and return the estimator.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training data.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row. None gives each row a weight of 1.

        Examples
        --------
        >>> GlobalKMeans(n_clusters=2).fit([[0], [2], [10], [12]]).inertia_
        4.0
        """
        points = self._validate_points(X, sample_weight, reset=True)
        unique_points = _deduplicate_points(points)
        k = self._validate_n_clusters(points)
        result = global_kmeans(_get_matrix(unique_points), k, self.method, unique_points.weights)
        self.inertias_ = result.inertias
        return self._set_fitted_attributes(result, points)


class MiniBatchKMeans(_BaseKMeans):
    """`streamkm.MiniBatchKMeans` with the interface of `sklearn.cluster.MiniBatchKMeans`.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters.
    batch_size : int, default=1024
        The maximum number of rows in a mini-batch.
    half_life : float or None, default=None
        The age, in rows, at which a row's weight has decayed to half. None disables the decay.
    random_state : int, RandomState or None, default=None
        The seed of the initialization and of the sampling of the coreset.
    init : str, callable or array-like, default="k-means++"
        If it is an array of initial centers, `fit` runs Lloyd's algorithm from them. Other values are ignored.
    max_iter : int, default=100
        The maximum number of Lloyd iterations. It is ignored unless `init` is an array.
    tol : float, default=0.0
        The convergence tolerance of Lloyd's algorithm, as in `KMeans`. It is ignored unless `init` is an array.
    verbose, compute_labels, max_no_improvement, init_size, n_init, reassignment_ratio
        Ignored, because the online model has its own initialization and makes one pass. They are accepted for
        compatibility with scikit-learn.

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, n_iter_, n_steps_
        As in scikit-learn.
    model_ : streamkm.MiniBatchKMeans
        The underlying online model.

    References
    ----------
    .. [1] D. Sculley, "Web-scale k-means clustering", WWW, 2010.

    Examples
    --------
    >>> model = MiniBatchKMeans(n_clusters=2, random_state=0).fit([[0], [2], [10], [12]])
    >>> model.cluster_centers_.tolist()
    [[1.0], [11.0]]
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        batch_size: int = 1024,
        half_life: float | None = None,
        random_state: Any = None,
        init: Any = "k-means++",
        max_iter: int = 100,
        verbose: int = 0,
        compute_labels: bool = True,
        tol: float = 0.0,
        max_no_improvement: int | None = 10,
        init_size: int | None = None,
        n_init: int | str = "auto",
        reassignment_ratio: float = 0.01,
    ) -> None:
        self.n_clusters = n_clusters
        self.batch_size = batch_size
        self.half_life = half_life
        self.random_state = random_state
        self.init = init
        self.max_iter = max_iter
        self.verbose = verbose
        self.compute_labels = compute_labels
        self.tol = tol
        self.max_no_improvement = max_no_improvement
        self.init_size = init_size
        self.n_init = n_init
        self.reassignment_ratio = reassignment_ratio

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train a new model by one pass over `X` and a reseed, and return the estimator.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row. None gives each row a weight of 1.

        Examples
        --------
        >>> MiniBatchKMeans(n_clusters=2, random_state=0).fit([[0], [2], [10], [12]]).labels_.tolist()
        [0, 0, 1, 1]
        """
        points = self._validate_points(X, sample_weight, reset=True)
        self._validate_n_clusters(points)
        self._initialize_model()
        # With decay, the row order matters.
        training_points = points if self.half_life else _deduplicate_points(points)
        self.model_.learn_many(_get_matrix(training_points), training_points.weights)
        if not (isinstance(self.init, str) or callable(self.init)):
            result = kmeans(_get_matrix(points), self.n_clusters, self.init, 1, self.max_iter, self.tol, points.weights)
            return self._set_fitted_attributes(result, points)
        self.model_.reseed()
        return self._set_attributes_from_model(points)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Update the model with a batch, and return the estimator. The centers do not depend on the batch boundaries.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The next rows of the stream.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row. None gives each row a weight of 1.

        Examples
        --------
        >>> model = MiniBatchKMeans(n_clusters=2, random_state=0)
        >>> model.partial_fit([[0], [10]]).partial_fit([[2], [12]]).cluster_centers_.tolist()
        [[1.0], [11.0]]
        """
        points = self._validate_points(X, sample_weight, reset=not hasattr(self, "model_"))
        if not hasattr(self, "model_"):
            self._initialize_model()
        self.model_.learn_many(_get_matrix(points), points.weights)
        return self._set_attributes_from_model(points)

    def _initialize_model(self) -> None:
        self.model_ = minibatch.MiniBatchKMeans(
            self.n_clusters, self.half_life, _derive_seed(self.random_state), batch_size=self.batch_size
        )

    def _set_attributes_from_model(self, points: AnyPoints) -> Self:
        self.n_steps_ = -(-self.model_.n_records // self.batch_size)
        return self._set_fitted_attributes(_compute_clustering(points, self.model_.cluster_centers_), points)
