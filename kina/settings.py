"""Environment variables with which tests have a build check itself."""

import os


def is_checked_build() -> bool:
    """Whether libraries are built to find stray accesses. See `backend/support/checked.c`."""
    return os.environ.get("KINA_CHECKED") == "1"


def verifies_passes() -> bool:
    """Whether a build verifies the IR after the frontend and each pass, as `kina-opt` does."""
    return os.environ.get("KINA_VERIFY_PASSES") == "1"
