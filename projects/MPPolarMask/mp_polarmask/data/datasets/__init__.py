"""Annotation readers, and the discovery that selects them for a file, directory or zip."""

from .discovery import Dataset, read_labels
from .options import ReaderOptions

__all__ = ["Dataset", "ReaderOptions", "read_labels"]
