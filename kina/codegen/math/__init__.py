"""Definitions of the math functions, on scalars and vectors."""
