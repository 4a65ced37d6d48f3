"""Environment variables with which tests have a build check itself."""

import os


def is_checked_build() -> bool:
    """Whether libraries are built to find stray accesses. See `backend/support/checked.c`."""
    return os.environ.get("KINA_CHECKED") == "1"
