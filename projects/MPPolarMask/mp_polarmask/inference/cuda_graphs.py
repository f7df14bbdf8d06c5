"""Captures a function as CUDA graphs, which replay its kernels without launch overhead."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_MAX_GRAPH_COUNT = 16


@dataclass
class _Capture[Output]:
    graph: torch.cuda.CUDAGraph
    static_input: Tensor
    static_output: Output


class CudaGraphCache[Output]:
    """Replays `function` from an LRU cache that holds one CUDA graph per input shape.

    The output is in the graphs' shared memory pool, and is valid only until the next call.
    """

    def __init__(self, function: Callable[[Tensor], Output], device: torch.device) -> None:
        self._function = function
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._captures: OrderedDict[torch.Size, _Capture[Output]] = OrderedDict()

    def __call__(self, batch: Tensor) -> Output:
        if batch.shape not in self._captures:
            self._captures[batch.shape] = self._capture_graph(batch.clone())
            if len(self._captures) > _MAX_GRAPH_COUNT:
                self._captures.popitem(last=False)
        self._captures.move_to_end(batch.shape)
        capture = self._captures[batch.shape]
        capture.static_input.copy_(batch)
        capture.graph.replay()
        return capture.static_output

    def _capture_graph(self, static_input: Tensor) -> _Capture[Output]:
        self._function(static_input)  # Warm-up: kernel selection must not run during a capture.
        graph = torch.cuda.CUDAGraph()
        with (
            torch.cuda.device(self._stream.device),
            torch.cuda.graph(graph, self._pool, self._stream),
        ):
            static_output = self._function(static_input)
        return _Capture(graph, static_input, static_output)
