"""Quantizes a photograph to 16 colours with one mini-batch pass over its pixels. Writes colours.jpg."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.cbook import get_sample_data

from streamkm import MiniBatchKMeans

photo = plt.imread(get_sample_data("grace_hopper.jpg")) / 255  # a US Navy portrait, in the public domain
pixels = photo.reshape(-1, 3)

model = MiniBatchKMeans(n_clusters=16)
model.learn_many(pixels)  # in raster order, without shuffling
model.reseed()
quantized = model.cluster_centers_[model.predict_many(pixels)].reshape(photo.shape)

print(f"PSNR {-10 * np.log10(np.mean((photo - quantized) ** 2)):.1f} dB")
plt.imsave("colours.jpg", np.hstack([photo, quantized.clip(0, 1)])[::2, ::2])
