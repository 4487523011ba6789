"""Pretend GPUs for a CPU-only torch. `install` must run before torch is imported; see README.md."""

import ctypes
import hashlib
import importlib.machinery
import importlib.util
import itertools
import os
import runpy
import shutil
import subprocess
import sys
import types
import weakref
from pathlib import Path

import pretend_cudnn
import pretend_nccl

HERE = Path(__file__).resolve().parent
_COMPILER = os.environ.get("CXX", "g++")
_backend = None
_pools = itertools.count(1)


def obstacle():
    """Why the backend cannot be built here, or `None` if it can."""
    if sys.platform != "linux":
        return "pretend GPUs need Linux"
    if not shutil.which(_COMPILER):
        return f"pretend GPUs need the C++ compiler {_COMPILER}"
    version = _version_of(Path(importlib.util.find_spec("torch").origin).parent)
    return "pretend GPUs need a CPU-only build of torch" if version["cuda"] or version["hip"] else None


def is_on():
    """Whether this process's GPUs are pretend ones."""
    return _backend is not None


def install():
    """Switches the pretend GPUs on for this process, once it imports torch, and for the processes that it starts."""
    if any(isinstance(finder, _ImportHook) for finder in sys.meta_path):
        return
    if "torch" in sys.modules:
        raise RuntimeError("pretend_cuda.install() must run before torch is imported")
    if reason := obstacle():
        raise RuntimeError(reason)
    os.environ.setdefault("PRETEND_GPUS", "1")
    paths = [str(HERE), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(paths))
    sys.meta_path.insert(0, _ImportHook())


def waits():
    """How often the host has waited for a device: values read, blocking copies to the host, `synchronize`."""
    return _backend.get_waits()


def blocking_uploads():
    """How many copies to a device lacked `non_blocking`. On a real GPU each of these waits too."""
    return _backend.get_uploads()


def touched():
    """The devices on which this process would hold a context."""
    return [index for index in range(64) if _backend.get_touched() >> index & 1]


def set_capacity(size):
    """Gives each device this many bytes, beyond which it raises `torch.OutOfMemoryError`."""
    _backend.set_capacity(ctypes.c_int64(size))


def _version_of(torch_folder):
    return runpy.run_path(torch_folder / "version.py")


def _build(torch_folder):
    import fcntl  # Windows has none, and must get as far as `obstacle`

    source, version = HERE / "backend.cpp", _version_of(torch_folder)
    texts = source.read_bytes() + (HERE / "stream_order.h").read_bytes()
    digest = hashlib.sha256(texts + bytes(torch_folder)).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pretend_cuda"
    library = cache / f"{version['__version__']}-{digest}.so"
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            print("pretend_cuda: compiling the backend, once", file=sys.stderr)
            partial, libs = library.with_suffix(".partial"), torch_folder / "lib"
            paths = [f"-I{torch_folder / 'include'}", f"-L{libs}", f"-Wl,-rpath,{libs}"]
            flags = ["-std=c++20", "-shared", "-fPIC", *paths]
            subprocess.run([_COMPILER, *flags, source, "-ltorch_cpu", "-lc10", "-o", partial], check=True)
            partial.rename(library)
    return library


def _load_backend(torch_folder):
    global _backend
    _backend = ctypes.CDLL(str(_build(torch_folder)))
    for name in ("get_waits", "get_uploads", "get_touched", "get_capacity"):
        getattr(_backend, name).restype = ctypes.c_int64
    _backend.begin_capture.restype, _backend.replay.restype = ctypes.c_void_p, ctypes.c_char_p
    _backend.install()


def _new_pool():
    return 0, next(_pools)


class _Graph:
    """Records kernels with their addresses and host values, and runs them again."""

    _handle = None

    def __new__(cls, keep_graph=False):
        return super().__new__(cls)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        cuda = sys.modules["torch"].cuda
        if cuda.current_stream() == cuda.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._pool = pool or _new_pool()
        self._handle = ctypes.c_void_p(_backend.begin_capture(ctypes.c_int64(self._pool[1])))
        self._drop = weakref.finalize(self, _backend.drop_graph, self._handle)
        self._drop.atexit = False

    def capture_end(self):
        _backend.end_capture()

    def replay(self):
        if self._handle is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if error := _backend.replay(self._handle):
            raise RuntimeError(error.decode())

    def reset(self):
        if self._handle is not None:
            self._handle = None
            self._drop()

    def pool(self):
        return self._pool


def _add_bindings(C):
    """Gives `torch._C` what a CUDA build has, so that the Python code of `torch.cuda` runs unchanged."""
    torch = sys.modules["torch"]

    def valid(index):
        if not 0 <= index < _backend.count_devices():
            raise RuntimeError("CUDA error: invalid device ordinal")
        return index

    def exchange_device(index):
        if index < 0:
            return -1
        torch.cuda._lazy_init()
        return _backend.exchange_device(valid(index))

    def set_device(index):
        exchange_device(index)
        _backend.touch_device(index)

    def init():
        if not _backend.start_driver():
            raise RuntimeError("No CUDA GPUs are available")
        torch.cuda._queued_calls.insert(0, (make_generators, []))

    def make_generators():
        torch.cuda.default_generators = tuple(C.Generator(f"cuda:{i}") for i in range(_backend.count_devices()))
        for generator in torch.cuda.default_generators:
            generator.seed()
            _backend.set_default_generator(ctypes.c_void_p(generator._cdata))

    def current_stream(index):
        stream = C._accelerator_getStream(index)
        return stream.stream_id, stream.device_index, stream.device_type

    class Stream(C.Stream):
        def __new__(cls, priority=0, **identity):
            torch.cuda._lazy_init()
            return super().__new__(cls, **identity) if identity else super().__new__(cls, "cuda", priority=priority)

        cuda_stream = property(lambda self: self.stream_id)

    class Event(C.Event):
        def __new__(cls, enable_timing=False, **_):
            return super().__new__(cls, "cuda", enable_timing=enable_timing)

        def elapsed_time(self, end):
            return 0.0

        cuda_event = property(lambda self: self.event_id)

    def scatter(tensor, devices, sizes, dim, streams):
        parts = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
        return [part.to(index, non_blocking=True) for part, index in zip(parts, devices, strict=False)]

    def gather(tensors, dim, index):
        return torch.cat([tensor.to("cpu" if index == -1 else index) for tensor in tensors], dim)

    def broadcast(tensors, devices, buffer_size):
        return [list(tensors)] + [[tensor.detach().to(index, copy=True) for tensor in tensors] for index in devices[1:]]

    C._CudaStreamBase, C._CudaEventBase = Stream, Event
    C._CUDAGraph, C._graph_pool_handle = _Graph, _new_pool
    C._scatter, C._gather, C._broadcast_coalesced = scatter, gather, broadcast
    C._cudart = types.SimpleNamespace(cudaMemGetInfo=C._accelerator_getMemoryInfo)
    C._host_emptyCache = lambda: None
    C._cuda_CUDAAllocator_AllocatorState = type("AllocatorState", (), {})  # `torch.compiler.reset` imports these two
    C._set_cached_tensors_enabled = lambda enabled: None
    C._nccl_version, C._nccl_version_suffix = lambda: 2 << 32 | 28 << 16, lambda: b""
    for name, function in {  # dynamo needs each of these to be a Python function of its own
        "init": init,
        "getDeviceCount": lambda: _backend.start_driver(),  # as on a real machine, `is_available` spoils a later fork
        "isInBadFork": lambda: bool(_backend.is_bad_fork()),
        "getDevice": lambda: _backend.get_device(),
        "setDevice": set_device,
        "exchangeDevice": exchange_device,
        "maybeExchangeDevice": lambda index: exchange_device(index),
        "synchronize": lambda: C._accelerator_synchronizeDevice(_backend.get_device()),
        "getCurrentStream": current_stream,
        "getCurrentRawStream": lambda index: current_stream(index)[0],
        "getDefaultStream": lambda index: (0, *current_stream(index)[1:]),
        "setStream": lambda **identity: C._accelerator_setStream(C.Stream(**identity)),
        "isCurrentStreamCapturing": lambda: bool(_backend.is_capturing()),
        "get_sync_debug_mode": lambda: _backend.get_sync_debug_mode(),
        "set_sync_debug_mode": lambda mode: _backend.set_sync_debug_mode(mode),
        "memoryStats": C._accelerator_getDeviceStats,
        "resetPeakMemoryStats": C._accelerator_resetPeakStats,
        "resetAccumulatedMemoryStats": C._accelerator_resetAccumulatedStats,
        "emptyCache": lambda: None,
        "clearCublasWorkspaces": lambda: None,
        "getArchFlags": lambda: None,
        "canDeviceAccessPeer": lambda a, b: True,
    }.items():
        setattr(C, "_cuda_" + name, function)


def _patch_torch(torch):
    """Replaces the few functions that were compiled to refuse CUDA."""
    torch._C._has_cuda = True
    torch.cuda._device_count_nvml = lambda: _backend.count_devices()
    torch.cuda._get_device_properties = lambda index: types.SimpleNamespace(
        name="Pretend GPU",
        major=8,
        minor=0,
        total_memory=_backend.get_capacity(),
        multi_processor_count=1,
        # The rest is an A100's. Libraries read these to choose kernels.
        clock_rate=1_410_000,
        memory_clock_rate=1_593_000,
        memory_bus_width=5120,
        L2_cache_size=40 << 20,
        warp_size=32,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=163 << 10,
        shared_memory_per_multiprocessor=164 << 10,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName="Pretend GPU",
        uuid=f"pretend-{index}",
    )
    base = torch._C.StorageBase

    def new(cls, *args, **kwargs):
        if kwargs.get("device") is None or torch.device(kwargs["device"]).type != "cuda":
            return base.__new__(cls, *args, **kwargs)
        with torch._C._DisableTorchDispatch():
            return torch.empty(args or 0, dtype=torch.uint8, device=kwargs["device"]).untyped_storage()

    def resize_(self, size):
        if self.device.type != "cuda":
            return base.resize_(self, size)
        other = new(None, size, device=self.device)
        if kept := min(size, self.nbytes()):
            ctypes.memmove(other.data_ptr(), self.data_ptr(), kept)
        _backend.swap_storages(ctypes.c_void_p(self._cdata), ctypes.c_void_p(other._cdata))
        return self

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = staticmethod(new), resize_
    pretend_cudnn.install(torch)
    torch._fused_sgd_ = _in_float32(torch, torch._fused_sgd_)


def _in_float32(torch, fused_sgd):
    """The CPU's fused SGD kernel gives wrong values for 16-bit tensors. CUDA's computes in float32."""

    def run(*lists, **options):
        if not (lists[0][0].is_cuda and lists[0][0].element_size() == 2):
            return fused_sgd(*lists, **options)
        copies = [[tensor.float() for tensor in tensors] for tensors in lists]
        fused_sgd(*copies, **options)
        for tensors, results in zip(lists, copies, strict=True):
            for tensor, result in zip(tensors, results, strict=True):
                tensor.copy_(result)

    return run


def _add_nccl(c10d):
    pretend_nccl.install(c10d, _backend)


_AFTER_IMPORT = {"torch._C": _add_bindings, "torch": _patch_torch, "torch.distributed.distributed_c10d": _add_nccl}


class _ImportHook:
    """Runs the steps above as torch's modules load. The backend goes first, as torch looks for CUDA only once."""

    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _AFTER_IMPORT else None
        if spec is None:
            return None
        if name == "torch._C" and _backend is None:
            _load_backend(Path(spec.origin).parent)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            _AFTER_IMPORT[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec
