"""Mini-batch k-means (Sculley, 2010)."""

from datetime import timedelta

from streamkm.cluster.online.core import OnlineKMeans


class MiniBatchKMeans(OnlineKMeans):
    """K-means that assigns a mini-batch of records to fixed centers, then updates them with learning rate 1/count.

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
    batch_size
        The maximum number of records in a mini-batch. A mini-batch is also limited to a quarter of the records
        learned before it, and to an eighth of `half_life`. Its boundaries do not depend on how the records are
        divided among calls.
    metric
        "euclidean" or "cosine". With "cosine", records and centers are normalized to unit norm.
    sparse
        Whether a key that is absent from a dict is zero instead of missing. See `SGDKMeans`.

    References
    ----------
    .. [1] D. Sculley, "Web-scale k-means clustering", WWW, 2010.

    Examples
    --------
    >>> model = MiniBatchKMeans(n_clusters=2)
    >>> model.learn_many([[0, 0], [0, 2], [9, 9], [9, 11]])
    >>> model.predict_many([[1, 1], [8, 8]]).tolist()
    [0, 1]
    """

    def __init__(
        self,
        n_clusters: int = 8,
        half_life: float | timedelta | None = None,
        seed: int | None = 0,
        auto_reseed: bool = True,
        batch_size: int = 1024,
        metric: str = "euclidean",
        sparse: bool = False,
    ) -> None:
        self.sparse = sparse
        super().__init__(n_clusters, half_life, seed, auto_reseed, batch_size, metric, sparse)
        self.batch_size = batch_size
