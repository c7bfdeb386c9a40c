"""The private Ray cluster behind `saltern serve`."""
