"""One module for each API: what its requests mean, and how its replies are written."""
