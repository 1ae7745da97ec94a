"""CUDA graphs: a function's thousands of kernel launches, recorded once and replayed as one."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from nnunet_gmln import acceleration

TensorFunction = Callable[..., Sequence[Tensor]]


class Replayed:
    """Calls `function` a few times as it is, then records it, and from then on replays the recording.

    Every call takes effect exactly once, so the function may update weights. It must get tensors of the
    same shapes each time, change its state in place, and never wait for the device.
    """

    WARM_UP_CALLS = 3  # compilation, cuDNN's search and lazy state cannot happen while recording

    def __init__(self, function: TensorFunction, report: Callable[[str], object] = warnings.warn) -> None:
        self._function = function
        self._report = report
        self._calls = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._outputs: Sequence[Tensor] = ()

    @property
    def is_recorded(self) -> bool:
        return self._graph is not None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        self._calls += 1
        if self._calls <= self.WARM_UP_CALLS:
            return self._warm_up(inputs)
        if self._calls == self.WARM_UP_CALLS + 1:
            self._record(inputs)
        if self._graph is None:
            return self._function(*inputs)
        for recorded, given in zip(self._inputs, inputs, strict=True):
            recorded.copy_(given, non_blocking=True)
        self._graph.replay()
        return [output.clone() for output in self._outputs]  # the next replay overwrites them

    def _warm_up(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        # Autograd ties leaves to the stream of their first use, and the default stream cannot be recorded.
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            outputs = self._function(*inputs)
        torch.cuda.synchronize()
        return [output.clone() for output in outputs]

    def _record(self, inputs: Sequence[Tensor]) -> None:
        self._inputs = [given.clone() for given in inputs]
        graph = torch.cuda.CUDAGraph()
        try:
            # Other threads go on loading data meanwhile.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._outputs = self._function(*self._inputs)
        except RuntimeError as error:
            self._report(f"Running without a CUDA graph, which is slower. Recording failed: {error}")
        else:
            self._graph = graph


class InferenceGraphs:
    """One network's recording for its latest input shape.

    The recording includes the merging of kernels, so it follows weights that are loaded in place. Weights
    that have moved get a new one.
    """

    def __init__(self) -> None:
        self._key: Hashable = None
        self._replayed: Replayed | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return InferenceGraphs, ()

    def run(
        self, network: nn.Module, function: TensorFunction, x: Tensor, *, variant: Hashable
    ) -> list[Tensor]:
        addresses = tuple(tensor.data_ptr() for tensor in chain(network.parameters(), network.buffers()))
        key = (x.shape, x.dtype, x.device, addresses, variant)
        if self._replayed is None or key != self._key:
            if acceleration.is_enabled("compile"):
                function = torch.compile(function, dynamic=False)
            self._key, self._replayed = key, Replayed(function)
        with torch.cuda.device(x.device):
            return list(self._replayed(x))
