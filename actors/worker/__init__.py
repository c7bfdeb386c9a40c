"""Runs a step on a device: the forward pass, and sampling."""
