"""Control over PyTorch's OpenMP threads."""

from .extension import native


def release_openmp_threads() -> None:
    """Put PyTorch's idle OpenMP threads to sleep now.

    With the LLVM or Intel runtime they otherwise spin for 0.2 s after a parallel region, on cores
    that another thread pool is about to use.
    """
    native.release_openmp_threads()
