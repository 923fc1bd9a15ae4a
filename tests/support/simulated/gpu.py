"""A simulated GPU that is as adversarial as CUDA's rules allow.

Queued work runs only when the host waits, and then in a seeded random order that respects nothing but streams. Fresh
memory holds NaN. Device addresses are not the host's, and accessing freed memory is an error.
"""

import random
import threading
import weakref
from collections import Counter, defaultdict, deque
from functools import cache
from typing import ClassVar

import numpy as np
import onnx

from engines.backends.onnx_reference import OnnxReferenceBackend
from engines.backends.onnxruntime.cpu import OnnxRuntimeCpuBackend
from engines.graph.tensor_spec import TensorSpec

PRIMARY_CONTEXT, FOREIGN_CONTEXT = 1, 2
_FIRST_ADDRESS = 1 << 60


class DeviceOutOfMemory(Exception):
    pass


class Memory:
    def __init__(self, address, size, context):
        self.address, self.bytes, self.context = address, np.full(size, 0xFF, np.uint8), context

    def __int__(self):
        return self.address


class Event:
    is_complete = False


class Gpu:
    current: ClassVar["Gpu"]

    def __init__(self, seed=0):
        Gpu.current = self
        self.model, self.driver_version = "Simulated GPU", 580
        self.random = random.Random(seed)
        self.capacity, self.hidden_bytes = 1 << 32, 0
        """`hidden_bytes` are in use, though they are reported as free."""
        self.counts = Counter()
        self.streams = {0: deque()}
        self.foreign_stream = self.create_stream()
        """The default stream of a context that is not the primary one, as `pycuda.autoinit` makes."""
        self.captures = {}
        """The work recorded so far on each capturing stream."""
        self.max_busy_stream_count = 0
        self.before_launch = lambda graph_name: None
        self._memory, self._pinned = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()
        self._next_address = _FIRST_ADDRESS
        self._lock = threading.RLock()
        self._context_stacks = defaultdict(list)

    def push_context(self, context=PRIMARY_CONTEXT):
        self._context_stacks[threading.get_ident()].append(context)

    def pop_context(self):
        self.get_context()
        self._context_stacks[threading.get_ident()].pop()

    def get_context(self):
        stack = self._context_stacks[threading.get_ident()]
        assert stack, "no context is current in this thread"
        return stack[-1]

    @property
    def pushed_context_count(self):
        return sum(map(len, self._context_stacks.values()))

    @property
    def used_bytes(self):
        with self._lock:
            return sum(len(memory.bytes) for memory in self._memory.values())

    @property
    def pinned_bytes(self):
        with self._lock:
            return sum(map(len, self._pinned.values()))

    def allocate(self, size, context=PRIMARY_CONTEXT):
        with self._lock:
            if self.used_bytes + size > self.capacity - self.hidden_bytes:
                raise DeviceOutOfMemory
            self.counts["allocations"] += 1
            memory = self._memory[self._next_address] = Memory(self._next_address, size, context)
            self._next_address += (size // 256 + 2) * 256
            return memory

    def allocate_pinned(self, size):
        with self._lock:
            self.counts["allocations"] += 1
            array = np.full(size, 0xFF, np.uint8)
            self._pinned[array.ctypes.data] = array
            return array

    def find_memory(self, address):
        with self._lock:
            return next((m for m in self._memory.values() if 0 <= address - m.address < len(m.bytes)), None)

    def view(self, address, shape, dtype=np.uint8, strides=None):
        """Return device or pinned memory as an array."""
        if memory := self.find_memory(address):
            return np.ndarray(shape, dtype, memory.bytes, address - memory.address, strides)
        with self._lock:
            for start, array in self._pinned.items():
                if 0 <= address - start < len(array):
                    return np.ndarray(shape, dtype, array, address - start, strides)
        raise AssertionError("this memory is neither allocated on the device nor pinned")

    def create_stream(self):
        handle = 100 + len(self.streams)
        while self.streams.setdefault(handle, queue := deque()) is not queue:
            handle += 1
        return handle

    def queue(self, stream, work):
        with self._lock:
            self.captures.get(stream, self.streams[stream]).append(work)
            self.max_busy_stream_count = max(self.max_busy_stream_count, sum(map(bool, list(self.streams.values()))))

    def copy(self, stream, target, target_pitch, source, source_pitch, width, height):
        assert min(target_pitch, source_pitch) >= width > 0
        if not (self.find_memory(target) and self.find_memory(source)):
            direction = "upload" if self.find_memory(target) else "download"
            self.counts.update({f"{direction}s": 1, f"{direction}ed_bytes": width * height})

        def copy_rows():
            rows = self.view(source, (height, width), strides=(source_pitch, 1))
            self.view(target, (height, width), strides=(target_pitch, 1))[:] = rows

        self.queue(stream, copy_rows)

    def copy_bytes(self, stream, target, source, size):
        self.copy(stream, target, size, source, size, size, 1)

    def launch(self, stream, graph, shapes, addresses, count_as="launches"):
        """Queue an ONNX graph. Like a real engine it takes time: its outputs hold NaN from its start to its end."""
        assert stream, "work on the default stream would block every other stream"
        inputs, outputs, infer, name = compile_graph(graph)
        self.before_launch(name)
        self.counts[count_as] += 1
        addresses, shapes, results = dict(addresses), dict(shapes), {}

        def start():
            self.counts.update(name.split("+"))
            results.update(infer({s.name: self.view(addresses[s.name], shapes[s.name], s.dtype) for s in inputs}))
            for spec in outputs:
                self.view(addresses[spec.name], (results[spec.name].nbytes,))[:] = 0xFF

        def end():
            for spec in outputs:
                self.view(addresses[spec.name], results[spec.name].shape, spec.dtype)[:] = results[spec.name]

        self.queue(stream, start)
        self.queue(stream, end)

    def launch_graph(self, stream, captured_work):
        self.counts["graph_launches"] += 1
        for work in captured_work:
            self.queue(stream, work)

    def record_event(self, stream):
        assert stream not in self.captures, "a capturing stream cannot be synchronized"
        event = Event()
        self.queue(stream, lambda: setattr(event, "is_complete", True))
        return event

    def synchronize(self, event):
        order = []
        while not event.is_complete:
            with self._lock:
                if len(order) != len(self.streams) or self.random.random() < 0.1:
                    order = self.random.sample(queues := list(self.streams.values()), len(queues))
                if queue := next(filter(None, order), None):
                    queue.popleft()()


@cache
def compile_graph(data):
    """Return the inputs, outputs, function and name of a serialized ONNX model."""
    model = onnx.load_model_from_string(data)
    is_fp16 = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)
    if is_fp16:  # On a GPU, ReLU turns NaN into 0.
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((), np.float16), "zero"))
        for index, node in reversed(list(enumerate(model.graph.node))):
            if node.op_type == "Relu":
                source, mask = node.input[0], f"{node.output[0]}.mask"
                node.CopyFrom(onnx.helper.make_node("Where", [mask, source, "zero"], node.output))
                model.graph.node.insert(index, onnx.helper.make_node("Greater", [source, "zero"], [mask]))
    backend, precision = (OnnxReferenceBackend(), "fp16") if is_fp16 else (OnnxRuntimeCpuBackend(), "fp32")
    inputs, outputs = (list(map(TensorSpec.read, values)) for values in (model.graph.input, model.graph.output))
    return inputs, outputs, backend.compile_function(model, precision), model.graph.name
