"""Runs a fused graph on a device: deployments, pages, steps, sampling and generation."""
