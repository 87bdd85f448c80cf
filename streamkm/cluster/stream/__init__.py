"""k-means on records in the user's units: the model of `streamkm cluster`, and the base of the detector's centroids."""
