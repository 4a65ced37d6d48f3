"""What the examples share. A command that runs as a script puts `examples/` on the path."""
