"""Language models: sources, families, compiler, artifacts, kernels, runtime and text."""
