"""Which replica gets a request, and what the cluster knows of its pages."""
