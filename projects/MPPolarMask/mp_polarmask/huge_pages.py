"""Transparent huge pages for PyTorch's CPU allocator."""

import os

HUGE_PAGES_VARIABLE = "THP_MEM_ALLOC_ENABLE"


def enable_huge_pages() -> None:
    """Avoid page faults that cost a tenth of a CPU training step.

    PyTorch reads the variable once, so this has no effect after the first tensor is allocated.
    """
    os.environ.setdefault(HUGE_PAGES_VARIABLE, "1")
