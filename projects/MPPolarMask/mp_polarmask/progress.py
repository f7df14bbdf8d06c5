"""Progress bars, which appear in a terminal or a notebook, and never in a log file."""

import sys
from typing import Any

from tqdm import tqdm


class ProgressBar(tqdm):
    """A `tqdm` that is disabled unless a user can see it."""

    monitor_interval = 0  # tqdm's monitor thread would outlive the bar.

    def __init__(self, *arguments: Any, disable: bool = False, **options: Any) -> None:
        ipython = sys.modules.get("IPython")
        is_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
        is_visible = is_notebook or sys.stderr.isatty()
        options = {"mininterval": 0.5, "miniters": 1} | options
        super().__init__(*arguments, disable=disable or not is_visible, **options)
