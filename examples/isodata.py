"""ISODATA tracks a cluster that splits and merges; the elbow and the silhouette agree on k. Writes isodata.png."""

import matplotlib.pyplot as plt
import numpy as np

from streamkm import ISODATA, select_k

rng, row_count = np.random.default_rng(0), 40_000
offset = 8 * np.sin(np.linspace(0, np.pi, row_count)) ** 4
true_labels = rng.integers(4, size=row_count)
rows = rng.normal(size=(row_count, 2)) + np.column_stack(
    [np.choose(true_labels, [offset, -offset, 20, -20]), 15 * (true_labels > 1)]
)

model = ISODATA(n_clusters=3, half_life=500)
_, axes = plt.subplots(1, 3, figsize=(11, 3), layout="constrained", width_ratios=[2, 1, 1])
axes[0].scatter(np.arange(row_count)[::20], rows[::20, 0], s=1, c="silver")
for batch in np.split(rows, 80):
    model.learn_many(batch)
    ids = model.cluster_ids
    axes[0].scatter([model.n_records] * len(ids), model.cluster_centers_[:, 0], c=[f"C{c}" for c in ids], s=8)
axes[0].set(title="Centres, coloured by id", xlabel="records")
for event in model.events:
    if event["type"] != "reseed":
        print(f"{event['type']} at {event['records']}: {event['parents']} -> {event['children']}")

selection = select_k(rows[19_000:21_000], k_max=10)
print(f"while they are apart: {selection}")
selection.plot(axes[1:])
plt.savefig("isodata.png", dpi=80)
