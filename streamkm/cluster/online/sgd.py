"""Online k-means by stochastic gradient descent (Bottou and Bengio, 1995)."""

from datetime import timedelta

from streamkm.cluster.online.core import DEFAULT_MAX_STEP_SIZE, OnlineKMeans


class SGDKMeans(OnlineKMeans):
    """K-means that updates the nearest center after every record, with learning rate 1/count.

    Parameters
    ----------
    n_clusters
        The number of clusters. The model has fewer until it has learned `n_clusters` distinct records.
    half_life
        The age at which a record's weight has decayed to half: in records, or in event time once `t` is given.
        None disables the decay.
    seed
        The random seed for the k-means++ initialization and for the sampling of the coreset.
    auto_reseed
        Whether to search a coreset of the stream periodically for centers with a lower error. If False, the updates
        are exactly those of [1]_.
    metric
        "euclidean" or "cosine". With "cosine", records and centers are normalized to unit norm.
    sparse
        Whether a key that is absent from a dict is zero, as in word counts, instead of missing. A sparse matrix as
        the first input has the same effect. Each record then updates its center immediately, in time proportional
        to its number of keys.

    References
    ----------
    .. [1] L. Bottou and Y. Bengio, "Convergence properties of the k-means algorithms", Advances in Neural
       Information Processing Systems 7, 1995.
    .. [2] D. Arthur and S. Vassilvitskii, "k-means++: the advantages of careful seeding", SODA, 2007.

    Examples
    --------
    >>> model = SGDKMeans(n_clusters=2)
    >>> for amount in [1, 100, 3, 102]:
    ...     model.learn_one({"amount": amount})
    >>> model.centers
    {0: {'amount': 2.0}, 1: {'amount': 101.0}}
    """

    _is_sequential = True

    def __init__(
        self,
        n_clusters: int = 8,
        half_life: float | timedelta | None = None,
        seed: int | None = 0,
        auto_reseed: bool = True,
        metric: str = "euclidean",
        sparse: bool = False,
    ) -> None:
        self.sparse = sparse
        super().__init__(n_clusters, half_life, seed, auto_reseed, DEFAULT_MAX_STEP_SIZE, metric, sparse)
