"""Speed measurements, on real models or on well-known shapes with random weights."""
