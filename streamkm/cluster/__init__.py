"""k-means: batch algorithms, online estimators, and the model of `streamkm cluster`."""
