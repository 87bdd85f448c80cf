"""Detects outliers among three Gaussian clusters. Writes outliers_2d.png."""

import matplotlib.pyplot as plt
import numpy as np

from streamkm import CentroidDetector

rng = np.random.default_rng(0)
blobs = rng.normal(size=(12_000, 2)) * [1.5, 0.8] + np.array([[0, 0], [12, 2], [5, 9]])[rng.integers(3, size=12_000)]
training_rows, test_rows = blobs[:10_000], np.vstack([blobs[10_000:], rng.uniform([-8, -6], [20, 15], (60, 2))])

detector = CentroidDetector()
detector.learn_many(training_rows)
is_flagged = detector.classify(detector.score_many(test_rows))
print(f"{is_flagged[-60:].sum()} of 60 scattered points and {is_flagged[:-60].sum()} of 2000 normal ones are flagged")

plt.figure(figsize=(6, 4), layout="constrained")
plt.scatter(*test_rows[~is_flagged].T, s=3, c="silver")
plt.scatter(*np.array([list(center.values()) for center in detector.centers.values()]).T, s=12, label="centroids")
plt.scatter(*test_rows[is_flagged].T, marker="x", c="crimson", label="flagged")
plt.legend()
plt.savefig("outliers_2d.png")
