"""What the examples share. Each command puts `examples/` on the path to import it."""
