"""Fit splats to posed photographs."""
