"""Several plain servers behind one address. Ray Serve keeps them running, and a front routes."""
