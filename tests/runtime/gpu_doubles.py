"""Stand-ins for a GPU: a counter for meta tensors, fake CUDA tensors, and CUDA graphs played on a CPU."""

import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import MagicMock, patch

import torch
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

GPU = torch.device("cuda", 0)
GB = 2**30

_LAST = torch.channels_last_3d


def tensors_in(*things):
    return [leaf for leaf in tree_leaves(things) if isinstance(leaf, torch.Tensor)]


def distinct_bytes(tensor):
    sides = [side for side, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return torch.Size(sides).numel() * tensor.element_size()


class Tally(TorchDispatchMode):
    """A launch is an op that is neither a view nor an allocation. It moves its operands and its results."""

    def __init__(self):
        super().__init__()
        self.launches = self.moved = self.peak = 0
        self._alive = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, operands = func.overloadpacket.__name__, tensors_in(args, kwargs)
        result = None if name.startswith("_fused") else func(*args, **(kwargs or {}))
        if name.startswith("convolution") and any(suggest_memory_format(t) == _LAST for t in operands):
            # cuDNN keeps the layout, and the meta device does not.
            result = tree_map_only(
                torch.Tensor, lambda t: t.contiguous(memory_format=_LAST) if t.ndim == 5 else t, result
            )
        results, given = tensors_in(result), {t.untyped_storage()._cdata for t in operands}
        for storage in (t.untyped_storage() for t in results):
            if storage._cdata not in given and storage._cdata not in self._alive:
                self._alive[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self._alive.pop, storage._cdata)
        self.peak = max(self.peak, sum(self._alive.values()))
        if operands + results and not (func.is_view or "empty" in name or name == "_unsafe_view"):
            self.launches += 1
            self.moved += sum(map(distinct_bytes, operands[name == "copy_" :] + results))
        return result


class Waits(TorchDispatchMode):
    """Lists the ops for which the host would wait for the GPU, and answers them with True."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        asks = torch.Tag.data_dependent_output in func.tags or func is torch.ops.aten.is_nonzero.default
        if asks:
            self.ops += [func] if args[0].is_cuda else []
            return True
        result = func(*args, **kwargs)
        if func is torch.ops.aten._to_copy.default and args[0].device != result.device:
            self.ops += [] if kwargs.get("non_blocking") else [func]
        return result


@contextmanager
def patched_cuda(**answers):
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(
                patch(f"torch.cuda.{name}", answer if callable(answer) else lambda *_, a=answer: a)
            )
        yield


@contextmanager
def fake_gpu(capability=(9, 0), memory=lambda *_: (40 * GB, 40 * GB)):
    """Tensors on `GPU` then have shapes, types and a device, but no values. Autograd's engine needs a driver."""
    driver = patched_cuda(
        is_available=True,
        is_bf16_supported=lambda **_: capability[0] >= 8,
        is_current_stream_capturing=False,
        get_device_capability=capability,
        get_device_name="Fake GPU",
        mem_get_info=memory,
        memory_reserved=0,
        max_memory_allocated=0,
        empty_cache=None,
        set_device=None,
        device=nullcontext(),
        _lazy_init=None,
    )
    foreach_types = [torch.Tensor, torch.nn.Parameter, FakeTensor]
    with (
        FakeTensorMode(allow_non_fake_inputs=True),  # first: it must see that there is no driver
        patch.object(FakeTensorMode, "avoid_device_init", True),
        driver,
        patch("torch.backends.cudnn.version", lambda: 9),
        patch("torch.utils._foreach_utils._foreach_supported_types", foreach_types),
        patch("torch.Generator", lambda *_: MagicMock(**{"manual_seed.return_value": None})),
    ):
        yield


class PlayedGraph(TorchDispatchMode):
    """Like a CUDA graph, repeats the recorded ops on the same memory and with the same Python numbers."""

    replays = 0

    def __init__(self):
        super().__init__()
        self._calls, self._has_just_run = [], True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in func.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = func(*args, **(kwargs or {}))
        if tensors_in(args, kwargs) and not func.is_view and torch.Tag.inplace_view not in func.tags:
            self._calls.append(
                (func, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result)))
            )
        return result

    def replay(self):
        PlayedGraph.replays += 1
        if self._has_just_run:  # a real recording runs nothing, so this stands for its first replay
            self._has_just_run = False
            return
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, recorded in self._calls:
                for old, new in zip(tensors_in(recorded), tensors_in(func(*args, **kwargs)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def played_graphs():
    return patched_cuda(
        CUDAGraph=PlayedGraph,
        graph=lambda graph, *_, **__: graph,
        graph_pool_handle=None,
        Stream=None,
        stream=nullcontext(),
        synchronize=None,
    )
