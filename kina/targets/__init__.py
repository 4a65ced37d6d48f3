"""One folder for each kind of hardware. Neither imports the other."""
