"""The host: x86-64 and aarch64. `pipeline.py` lists its passes."""
