"""The libraries that run an ONNX graph on the CPU: OpenVINO and ONNX Runtime."""

import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from ..config import get_option
from ..errors import UserError

NamedArrays = dict[str, np.ndarray]
CompiledGraph = Callable[[NamedArrays], NamedArrays]  # from a graph's inputs to its outputs

_OPENVINO_PRECISIONS = {"bfloat16": "bf16", "float32": "f32"}


def import_openvino() -> Any:
    """Import OpenVINO without its telemetry package, through which it reports every import."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


@cache
def _get_openvino_core() -> Any:
    """Return the process's only `Core`.

    Each `Core` replaces the alternate signal stack. If two are destroyed out of order, that stack
    is freed memory, and the next SIGINT crashes the process.
    """
    return import_openvino().Core()


class OpenVinoRuntime:
    def __init__(self) -> None:
        self.core = _get_openvino_core()
        has_bfloat16 = "BF16" in self.core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self.precisions = ["bfloat16", "float32"] if has_bfloat16 else ["float32"]  # fastest first
        self._thread_count = torch.get_num_threads()

    def compile_model(self, serialized_model: bytes, precision: str) -> CompiledGraph:
        """The outputs of the returned function are valid until the same thread's next call."""
        properties = {
            "INFERENCE_PRECISION_HINT": _OPENVINO_PRECISIONS[precision],
            "INFERENCE_NUM_THREADS": self._thread_count,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,
        }
        model = self.core.compile_model(self.core.read_model(serialized_model), "CPU", properties)
        names_by_output = [output.names for output in model.outputs]
        thread_state = threading.local()

        def run_graph(inputs: NamedArrays) -> NamedArrays:
            if not hasattr(thread_state, "request"):
                thread_state.request = model.create_infer_request()
            outputs = thread_state.request.infer(inputs, share_inputs=True, share_outputs=True)
            return {
                name: array
                for names, array in zip(names_by_output, outputs.values())
                for name in names
            }

        return run_graph


class OnnxRuntime:
    def __init__(self) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        self.precisions = ["float32"]
        self._onnxruntime: Any = onnxruntime
        self._thread_count = torch.get_num_threads()

    def compile_model(self, serialized_model: bytes, precision: str) -> CompiledGraph:
        options = self._onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._thread_count
        options.log_severity_level = 3  # errors
        # Spinning threads would slow the decoding, which follows on PyTorch's threads.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        providers = ["CPUExecutionProvider"]
        session = self._onnxruntime.InferenceSession(serialized_model, options, providers)
        output_names = [output.name for output in session.get_outputs()]
        return lambda inputs: dict(zip(output_names, session.run(None, inputs)))


Runtime = OpenVinoRuntime | OnnxRuntime
_RUNTIMES: dict[str, type[Runtime]] = {"openvino": OpenVinoRuntime, "onnxruntime": OnnxRuntime}


def list_installed_runtimes() -> list[str]:
    """Return the names of the installed runtimes, fastest first."""
    return [name for name in _RUNTIMES if find_spec(name)]


def create_runtime(name: str | None) -> Runtime:
    """Return the runtime "openvino" or "onnxruntime", or for None the fastest installed one."""
    name = name or next(iter(list_installed_runtimes()), "onnxruntime")
    runtime_class = get_option("runtime", name, _RUNTIMES)
    if name not in list_installed_runtimes():
        raise UserError(f"Running an exported file needs `pip install {name}`.")
    return runtime_class()
