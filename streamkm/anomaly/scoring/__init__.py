"""From statistics to one score: population distances, calibration, the combiner and the change-point test."""
