"""Serve's faster transport. Ray reads these on import, in every process that makes or takes calls."""

TRANSPORT_ENVIRONMENT = {
    # A call stays on one event loop at each end, instead of crossing two threads.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    # The default of 4 MiB is less than a large batch of the index or of the cache's events.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**30),
}
