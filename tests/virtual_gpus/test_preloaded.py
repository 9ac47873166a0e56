"""The calls that torch's CUDA build makes, with the stand-in preloaded over the real runtime."""

import ctypes
import sys
from pathlib import Path

import virtual

NO_KERNEL_IMAGE, CAPTURE_UNSUPPORTED, RELAXED = 209, 900, 2


def calls_through_the_global_scope():
    from virtual_gpus import build

    ctypes.CDLL(str(build.toolkit() / "lib/libcudart.so.13"), ctypes.RTLD_GLOBAL)
    cuda, word, byref = ctypes.CDLL(None), ctypes.c_int(), ctypes.byref

    def has_context(device):
        assert cuda.cuDevicePrimaryCtxGetState(device, byref(ctypes.c_uint()), byref(word)) == 0
        return bool(word.value)

    assert cuda.cudaSetDevice(1) == 0
    assert [has_context(device) for device in range(3)] == [False, True, False]

    assert cuda.cudaLaunchKernelExC(None, None, None) == NO_KERNEL_IMAGE
    errors = [cuda.cudaPeekAtLastError(), cuda.cudaGetLastError(), cuda.cudaGetLastError()]
    assert errors == [NO_KERNEL_IMAGE, NO_KERNEL_IMAGE, 0]

    stream, memory, mode = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int(RELAXED)
    assert cuda.cudaStreamCreate(byref(stream)) == cuda.cudaStreamBeginCapture(stream, 0) == 0
    for expected in (0, CAPTURE_UNSUPPORTED):
        assert cuda.cudaThreadExchangeStreamCaptureMode(byref(mode)) == 0
        assert cuda.cudaMalloc(byref(memory), ctypes.c_size_t(16)) == expected


def test_preloaded_stand_in_tracks_contexts_refuses_machine_code_and_relaxes_captures():
    source = "import test_preloaded; test_preloaded.calls_through_the_global_scope()"
    command = ["env", "-C", Path(__file__).parent, "LD_PRELOAD=libcuda.so.1", sys.executable, "-c", source]
    virtual.run("rtx4090x3", command)
