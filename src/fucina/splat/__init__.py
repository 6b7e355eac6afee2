"""Train, draw and store 3D Gaussian splats."""
