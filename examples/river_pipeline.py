"""A river pipeline under progressive validation: each record is predicted and evaluated before it is learned."""

from river import cluster, datasets, metrics, preprocessing

from streamkm import SGDKMeans

for clusterer in SGDKMeans(n_clusters=7), cluster.KMeans(n_clusters=7, halflife=0.1, sigma=1, seed=0):
    model, adjusted_rand = preprocessing.StandardScaler() | clusterer, metrics.AdjustedRand()
    for x, label in datasets.ImageSegments():
        adjusted_rand.update(label, model.predict_one(x))
        model.learn_one(x)
    print(f"{type(clusterer).__name__}: adjusted Rand index {adjusted_rand.get():.2f}")
