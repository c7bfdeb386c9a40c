"""Samplers keep the rows' settings and penalty counts beside the logits. sampling.py is their twin."""
