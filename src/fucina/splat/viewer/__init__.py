"""A browser's window on splats. The browser steers, and our own rasteriser draws."""

PORT = 8080
LAST_PORT = 65535
