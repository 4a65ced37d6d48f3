"""NVIDIA GPUs, for `@device` work. `pipeline.py` lists its passes."""
