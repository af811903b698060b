"""A CUDA card that is not there. Its tensors are CPU tensors, whose memory it marks as its own.

It refuses operations that mix devices, runs out of memory, lets copies to the host arrive late, and counts
operations, waits and bytes copied. With `shapes_only` its tensors hold nothing, so a model of any size fits.
"""

import threading
import weakref
from collections import Counter, deque
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from distro_swarm.optim import backend, basis
from distro_swarm.optim.gpu import launching

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
# The size of their result depends on the data, so the host waits for it.
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive"}
_MAY_MIX = {"__set__", "__get__", "_has_compatible_shallow_copy_type", "_foreach_copy_"}


class PretendGPU:
    def __init__(self, capacity=10**10, *, capability=(8, 6), shapes_only=False):
        self.capacity, self.capability, self.shapes_only = capacity, capability, shapes_only
        self.taken_by_others = 0
        self.failing = set()  # the numbers of allocations that fail
        self.spacing = 1  # between the positions that a tensor with only a shape is said to hold
        self.broken = {}  # by an operation's name, what it does to its result
        self.operations, self.waits, self.copied = Counter(), 0, 0
        self.allocations = self.allocated = self.peak = self.highest = 0
        self._allowed = capacity
        self._backing = torch.device("meta") if shapes_only else CPU
        self._own, self._pinned, self._awaited = (weakref.WeakSet() for _ in range(3))
        self._queue, self._finished = deque(), 0  # copies that are still on their way
        self._thread = threading.local()

    def __enter__(self):
        self._stack = stack = ExitStack()
        run, autocast = threading.Thread.run, torch.autocast
        for owner, replacements in {
            torch.cuda: self._cuda_functions(),
            torch: {"autocast": lambda kind, *a, **k: autocast("cpu" if kind == "cuda" else kind, *a, **k)},
            Tensor: {"record_stream": lambda tensor, _: self._address(tensor)},
            checkpoint: {"_allowed_determinism_checks_to_fns": {"default": lambda tensor: tensor.shape}},
            threading.Thread: {"run": lambda thread: self._in_modes(run, thread)},
            launching: {"launch": partial(self._launch, launching.launch), "address": self._address},
            backend: {"_chosen": {}, "_wanted": {}},
        }.items():
            stack.enter_context(mock.patch.multiple(owner, **replacements))
        stack.enter_context(self._modes())
        stack.callback(basis.patterns.cache_clear)
        stack.callback(launching.sign_words.cache_clear)
        return self

    def __exit__(self, *_):
        self._stack.close()

    def holds(self, tensor):
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._own

    @contextmanager
    def _modes(self):
        with _Functions(self), _Operations(self):
            yield

    def _in_modes(self, function, *arguments):
        with self._modes():
            function(*arguments)

    @contextmanager
    def _computing(self, is_on_device):
        before, self._thread.is_on_device = getattr(self._thread, "is_on_device", False), is_on_device
        try:
            yield
        finally:
            self._thread.is_on_device = before

    def _cuda_functions(self):
        gpu = self

        class Event:
            ticket = 0

            def record(self, stream=None):
                self.ticket = gpu._finished + len(gpu._queue)

            def synchronize(self):
                gpu.operations["wait for an earlier event"] += 1
                gpu._catch_up(self.ticket)

        class Stream:
            """All streams run in one order here, so a race between two of them does not show."""

            def __init__(self, *_):
                pass

            def wait_stream(self, other):
                gpu.operations["wait for another stream"] += 1

        def reset_peak(*_):
            self.peak = self.allocated

        def set_fraction(fraction, *_):
            self._allowed = fraction * self.capacity

        return {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "get_device_name": lambda *_: "Pretend GPU",
            "get_device_capability": lambda *_: self.capability,
            "get_device_properties": lambda *_: SimpleNamespace(total_memory=self.capacity),
            "mem_get_info": lambda *_: (self.capacity - self.taken_by_others - self.allocated, self.capacity),
            "memory_allocated": lambda *_: self.allocated,
            "memory_reserved": lambda *_: self.allocated,
            "max_memory_allocated": lambda *_: self.peak,
            "reset_peak_memory_stats": reset_peak,
            "set_per_process_memory_fraction": set_fraction,
            "empty_cache": lambda: None,
            "synchronize": lambda *_: self._wait(),
            "current_stream": Stream,
            "stream": lambda _: nullcontext(),
            "Stream": Stream,
            "is_current_stream_capturing": lambda: False,
            "device": lambda _: nullcontext(),
            "Event": Event,
        }

    def _catch_up(self, ticket=float("inf")):
        with _for_real():
            while self._queue and self._finished < ticket:
                self._finished += 1
                self._queue.popleft()()

    def _wait(self):
        self.waits += 1
        self._catch_up()

    def _allocate(self, storage):
        size, self.allocations = storage.nbytes(), self.allocations + 1
        room = min(self._allowed, self.capacity - self.taken_by_others)
        if size and (self.allocations in self.failing or self.allocated + size > room):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self._own.add(storage)
        self.allocated += size
        self.peak, self.highest = max(self.peak, self.allocated), max(self.highest, self.allocated)
        weakref.finalize(storage, lambda: setattr(self, "allocated", self.allocated - size))

    def _address(self, tensor):
        assert self.holds(tensor), "a kernel was given an address in host memory"
        return tensor.data_ptr()

    def _launch(self, launch, kernel, *arguments, **constants):
        for tensor in (one for one in arguments if isinstance(one, Tensor)):
            assert self.holds(tensor) and tensor.is_contiguous(), f"{kernel} cannot read an argument"
        self.operations["kernel"] += 1
        if not self.shapes_only:
            with _for_real():
                launch(kernel, *arguments, **constants)

    def _made_up(self, tensor):
        """What a tensor with only a shape is said to hold: no NaN, and positions that are spread out."""
        if tensor.is_floating_point():
            return torch.full(tensor.shape, 1e6 if tensor.numel() < 10**4 else 0.0, dtype=tensor.dtype)
        if tensor.dtype == torch.int64 and tensor.ndim == 1:
            return torch.arange(len(tensor)) * self.spacing
        return torch.full(tensor.shape, getattr(tensor, "count", 0), dtype=tensor.dtype)

    def _copy(self, target, source, non_blocking=False):
        """Between the host and the card. A blocking copy converts on the host, as CUDA's do."""
        is_upload = self.holds(target)
        on_host, on_card = (source, target) if is_upload else (target, source)
        is_pinned = on_host.untyped_storage() in self._pinned
        self.operations["copy"] += 1
        self.copied += on_card.numel() * (on_host if non_blocking else on_card).itemsize
        if not (non_blocking and is_pinned):
            self._wait()
        with _for_real():
            if self.shapes_only:  # only the host's part of the work
                if is_upload and not is_pinned:
                    _through_the_driver(source, target.dtype)
                elif not is_upload and not is_pinned:
                    _from_the_driver(target, source.dtype, self._made_up)
            elif not (non_blocking and is_pinned):
                target.copy_(source)
            elif is_upload:
                if source.untyped_storage() in self._awaited:  # the card works in order
                    self._catch_up()
                target.copy_(sent := source.clone())
                self._queue.append(partial(_check_unchanged, source, sent))
            else:
                self._queue.append(partial(target.copy_, source.clone()))
                self._awaited.add(target.untyped_storage())
                target.fill_(77)
        return target

    def _move(self, tensor, *arguments, copy=False, **options):
        if arguments and isinstance(arguments[0], Tensor):
            arguments = (CUDA if self.holds(arguments[0]) else CPU, arguments[0].dtype, *arguments[1:])
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
        if device and device.type == "meta":
            return tensor.to(device)
        is_here = self.holds(tensor)
        is_there = is_here if device is None else device.type == "cuda"
        with self._computing(is_there):
            if is_here == is_there:
                return tensor.to(dtype or tensor.dtype, copy=copy)
            target = torch.empty_like(tensor, dtype=dtype, device=self._backing if is_there else CPU)
        return self._copy(target, tensor.detach(), non_blocking)

    def _call(self, function, arguments, options):
        name, first = getattr(function, "__name__", ""), arguments[0] if arguments else None
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
        is_on_device = any(map(self.holds, tensors))
        if name == "__get__" and is_on_device:
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False, "is_meta": False}
            if (attribute := getattr(function.__self__, "__name__", "")) in answers:
                return answers[attribute]
        elif (
            name == "__set__"
            and function.__self__.__name__ == "data"
            and first.is_meta != arguments[1].is_meta
        ):
            with _for_real():  # PyTorch allows this between the host and a real card
                return torch.utils.swap_tensors(first, torch.nn.Parameter(arguments[1], first.requires_grad))
        elif name in ("to", "cpu", "cuda", "type_as"):
            return self._move(first, *([name] if name in ("cpu", "cuda") else arguments[1:]), **options)
        elif name == "copy_" and self.holds(first) != self.holds(arguments[1]):
            return self._copy(*arguments, **options)
        elif name == "backward" and is_on_device and len(arguments) == 1 and options["gradient"] is None:
            with self._computing(True), _Functions(self):  # so that hooks see the card too
                roots = (first,), (torch.ones_like(first),), False, False, ()
                return torch.autograd.graph._engine_run_backward(*roots, True, True)
        elif name == "tolist" and is_on_device:
            return self._move(first, CPU).tolist()
        elif name in ("numpy", "__array__") and is_on_device:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        elif options.pop("pin_memory", False):
            self._pinned.add((result := function(*arguments, **options)).untyped_storage())
            return result
        elif name in ("tensor", "as_tensor", "new_tensor") and (
            is_on_device or torch.device(options.get("device") or CPU).type == "cuda"
        ):
            dtype = options.get("dtype") or (first.dtype if name == "new_tensor" else None)
            data = arguments[name == "new_tensor"]
            return self._move(data if isinstance(data, Tensor) else torch.tensor(data), CUDA, dtype)
        if options.get("device") is not None and name != "_parse_to":
            if is_on_device := torch.device(options["device"]).type == "cuda":
                options["device"] = self._backing
        elif is_on_device and name not in _MAY_MIX and any(t.ndim and not self.holds(t) for t in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        elif is_on_device and name == "_foreach_copy_":
            assert all(map(self.holds, tensors)), "PyTorch would copy these one by one, and wait for each"
        with self._computing(is_on_device):
            result = function(*arguments, **options)
        if is_on_device and name == "count_nonzero":
            result.count = first.numel()
        return result

    def _operate(self, operation, arguments, options):
        if not getattr(self._thread, "is_on_device", False):
            return operation(*arguments, **options)
        name = operation.overloadpacket.__name__
        self.operations[name] += 1
        if name in _WAITING and self.holds(arguments[0]):
            self._wait()
            if self.shapes_only and name == "_local_scalar_dense":
                return self._made_up(arguments[0]).item()
        result = operation(*arguments, **options)
        given = {id(one.untyped_storage()) for one in tree_leaves(arguments) if _is_dense(one)}
        for tensor in filter(_is_dense, tree_leaves(result)):
            if not self.holds(tensor) and id(tensor.untyped_storage()) not in given:
                self._allocate(tensor.untyped_storage())
        return self.broken[name](result) if name in self.broken else result


class _Functions(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, arguments=(), options=None):
        return self.gpu._call(function, arguments, dict(options or {}))


class _Operations(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        with torch._C.DisableTorchFunction():
            return self.gpu._operate(operation, arguments, options or {})


@contextmanager
def _for_real():
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        yield


def _is_dense(value):
    return isinstance(value, Tensor) and value.layout == torch.strided


def _check_unchanged(source, sent):
    assert source.view(torch.uint8).equal(sent.view(torch.uint8)), "a buffer changed while it was being sent"


_DRIVER_BYTES = 1 << 22


def _through_the_driver(source, dtype):
    """The driver copies pageable memory into a small pinned buffer of its own."""
    buffer = torch.empty(_DRIVER_BYTES, dtype=torch.uint8).view(dtype)
    for part in source.to(dtype).reshape(-1).split(len(buffer)):
        buffer[: len(part)] = part


def _from_the_driver(target, dtype, made_up):
    landing = target if target.dtype == dtype else torch.empty(target.shape, dtype=dtype)
    if target.is_floating_point() and target.numel() >= 10**4:
        landing.zero_()
    else:
        landing.copy_(made_up(landing))
    target.copy_(landing)
