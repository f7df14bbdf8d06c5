import sys
from types import SimpleNamespace

import pytest

from mp_polarmask.progress import ProgressBar


@pytest.mark.parametrize("frontend", ["log", "terminal", "notebook"])
def test_progress_bar_is_hidden_only_in_logs(frontend, capsys, monkeypatch):
    shell = SimpleNamespace(kernel=object()) if frontend == "notebook" else None
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: frontend == "terminal")
    assert list(ProgressBar(range(3))) == [0, 1, 2]
    assert ("3/3" in capsys.readouterr().err) == (frontend != "log")
