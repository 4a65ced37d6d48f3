"""From a `gpu.module` to PTX, and into a library."""

ARCHITECTURES = {
    "sm_75": 63,
    "sm_80": 70,
    "sm_86": 71,
    "sm_89": 78,
    "sm_90": 78,
    "sm_100": 86,
    "sm_120": 87,
}
"""What `--gpu-arch` takes, and the oldest version of PTX for each. Newer GPUs run older code."""

DEFAULT_ARCHITECTURE = "sm_80"
