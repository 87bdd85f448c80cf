"""Benchmarks of streamkm against other libraries. `make bench` runs every suite and rewrites docs/benchmarks.md."""

from sklearn.cluster import KMeans

# scikit-learn discovers the loaded BLAS libraries at its first fit. If faiss's is among them, it fails to limit BLAS to
# one thread inside its parallel loops, and runs up to 25 times slower. This fit runs before faiss is imported.
KMeans(1).fit([[0.0]])
