"""What stands between the HTTP routes and the replicas."""
