"""streamkm on Apache Spark. It requires the `spark` extra on the driver and on every executor."""

from streamkm.spark.batch_replay import Replay, replay
from streamkm.spark.clustering import SparkClustering, kmeans
from streamkm.spark.fit_transform import fit, transform
from streamkm.spark.streaming import cluster, run

__all__ = ["Replay", "SparkClustering", "cluster", "fit", "kmeans", "replay", "run", "transform"]
