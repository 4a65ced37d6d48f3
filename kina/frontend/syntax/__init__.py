"""Text to the syntax tree, from either syntax, and back to S-expressions."""
