"""The kernels of a training step: their contracts, their sources and their references.

`shared/` holds all that does not depend on a backend, written against the `lanes.h` of each.
"""
