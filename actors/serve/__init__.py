"""An engine as a replica of Ray Serve. No other part of this package imports Ray."""
