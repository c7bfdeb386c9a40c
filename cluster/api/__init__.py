"""The HTTP API, over any `ClusterService`."""
