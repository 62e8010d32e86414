"""The Ray executor: the cluster, its actor pools, the writers, and crash isolation."""
