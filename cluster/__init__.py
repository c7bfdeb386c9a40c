"""What users touch: configuration, the HTTP API and the command line."""
