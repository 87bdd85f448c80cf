"""Texture segmentation from 16 x 16 patches: random initialization against global k-means. Writes textures.png."""

import time

import matplotlib.pyplot as plt
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from streamkm import global_kmeans, kmeans

# A noisy mosaic of nine gratings that differ in orientation or frequency.
rng, (y, x) = np.random.default_rng(0), np.mgrid[:96, :96]
gratings = [
    np.sin(frequency * (x * np.cos(angle) + y * np.sin(angle))) for frequency in (0.7, 1.3, 2.1) for angle in (0, 1, 2)
]
image = np.block([gratings[:3], gratings[3:6], gratings[6:]]) + rng.normal(0, 1, (288, 288))

# The magnitude of a patch's spectrum is invariant to the patch's position in the texture.
patches = sliding_window_view(image, (16, 16))[::8, ::8]
rows = np.abs(np.fft.rfft2(patches)).reshape(-1, 16 * 9)
global_kmeans(rows[:50], 2, "fast")  # warm-up, so that the timings exclude start-up

_, axes = plt.subplots(1, 4, figsize=(10, 2.8), layout="constrained")
axes[0].imshow(image, cmap="gray")
methods = {
    "random seeds": lambda: [kmeans(rows, 9, init="random", seed=seed) for seed in range(9)],
    "fast": lambda: [global_kmeans(rows, 9, "fast")],
    "kdtree": lambda: [global_kmeans(rows, 9, "kdtree")],
}
for ax, (name, method) in zip(axes[1:], methods.items(), strict=True):
    start = time.perf_counter()
    runs = sorted(method(), key=lambda run: run.inertia)
    median_run = runs[len(runs) // 2]
    print(f"{name}: error {median_run.inertia:,.0f} in {(time.perf_counter() - start) / len(runs):.3f} s")
    ax.imshow(median_run.labels.reshape(patches.shape[:2]), cmap="tab10")
    ax.set_title(name)
for ax in axes:
    ax.axis("off")
plt.savefig("textures.png", dpi=70)
