"""Text to the syntax tree, in both spellings, and back to S-expressions."""
