"""CUDA graphs: a function's thousands of kernel launches, recorded once and replayed as one."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

TensorFunction = Callable[..., Sequence[Tensor]]


class RecordingFailed(RuntimeError):
    pass


class Replayed:
    """Calls `function` a few times as it is, then records it, and from then on replays the recording.

    Every call takes effect exactly once, so the function may update weights. It must get tensors of the
    same shapes each time, change its state in place, and never wait for the device. Recordings that never
    run at the same time can share their working memory, a `pool`.
    """

    WARM_UP_CALLS = 3  # compilation, cuDNN's search and lazy state cannot happen while recording

    def __init__(self, function: TensorFunction, pool: Any) -> None:
        self._function, self._pool = function, pool
        self._calls = 0
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._outputs: Sequence[Tensor] = ()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self._calls < self.WARM_UP_CALLS:
            return self._warm_up(inputs)
        if self._graph is None:
            self._graph = self._record(inputs)
        for recorded, given in zip(self._inputs, inputs, strict=True):
            recorded.copy_(given, non_blocking=True)
        self._graph.replay()
        return [output.clone() for output in self._outputs]  # the next replay in the pool overwrites them

    def _warm_up(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        # Autograd ties leaves to the stream of their first use, and the default stream cannot be recorded.
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            outputs = self._function(*inputs)
        torch.cuda.synchronize()
        self._calls += 1
        return [output.clone() for output in outputs]

    def _record(self, inputs: Sequence[Tensor]) -> torch.cuda.CUDAGraph:
        self._inputs = [given.clone() for given in inputs]
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.collect()
        gc.disable()  # freeing an old graph during a recording would invalidate it
        try:
            # Other threads go on loading data meanwhile.
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                self._outputs = self._function(*self._inputs)
        except torch.OutOfMemoryError:
            self._pool = None  # the recording has ended properly, and its pool may have ended with it
            raise
        except RuntimeError as error:
            raise RecordingFailed(f"Recording a CUDA graph failed: {str(error).splitlines()[0]}") from error
        finally:
            if collects:
                gc.enable()
        return graph
