"""Clusters handwritten digits, and assigns each of the ten clusters its majority label. Writes digits.png."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.manifold import TSNE

from streamkm import global_kmeans

pixels, digits = load_digits(return_X_y=True)
embedding = TSNE(random_state=0, max_iter=500).fit_transform(pixels)
for name, rows in ("pixels", pixels), ("t-SNE", embedding):
    labels = global_kmeans(np.ascontiguousarray(rows, float), 10).labels
    correct_count = sum(np.bincount(digits[labels == c]).max() for c in range(10))
    print(f"{name}: {correct_count / len(digits):.1%} right")

plt.figure(figsize=(5, 4), layout="constrained")
plt.scatter(*embedding.T, c=labels, s=4, cmap="tab10")
for c in range(10):
    plt.annotate(np.bincount(digits[labels == c]).argmax(), embedding[labels == c].mean(axis=0), size=16)
plt.axis("off")
plt.savefig("digits.png")
