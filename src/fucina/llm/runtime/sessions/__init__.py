"""Named conversations over one loaded model, and the files that they are saved in."""
