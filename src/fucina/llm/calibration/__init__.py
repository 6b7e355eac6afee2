"""Runs a model on a text, a part at a time, to choose its formats and to guide their rounding."""
