import subprocess
import sys

from mp_polarmask.inference.onnx_runtimes import create_runtime


def test_sigint_does_not_crash_after_openvino_runtimes_are_destroyed_out_of_order():
    script = f"""
import signal
from {create_runtime.__module__} import {create_runtime.__name__} as create
first = create("openvino")
second = create("openvino")
del first, second
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.raise_signal(signal.SIGINT)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert b"KeyboardInterrupt" in result.stderr
