"""What the kernel compiles to for real cards. No GPU is needed to see that."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import nvidia
import pytest

from p2ptree.runtime.gpu import kernel

CUDA_13 = next(Path(folder, "cu13") for folder in nvidia.__path__ if Path(folder, "cu13").is_dir())
CUDA_12 = Path(sys.prefix, "cuda12", "nvidia", "cuda_nvrtc")


def compile_cubin(toolkit, architecture, *options):
    (builtins,) = (toolkit / "lib").glob("libnvrtc-builtins.so.*")
    (library,) = (toolkit / "lib").glob("libnvrtc.so.*")
    ctypes.CDLL(str(builtins))
    nvrtc, program, size = ctypes.CDLL(str(library)), ctypes.c_void_p(), ctypes.c_size_t()
    assert (
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), kernel.source().encode(), b"kernel.cu", 0, None, None)
        == 0
    )
    # CuPy adds -ftz=true.
    words = [word.encode() for word in (*kernel.OPTIONS, "-ftz=true", f"-arch=sm_{architecture}", *options)]
    status = nvrtc.nvrtcCompileProgram(program, len(words), (ctypes.c_char_p * len(words))(*words))

    def fetch(part):
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
        return buffer.raw

    assert status == 0, fetch("ProgramLog").decode()
    return fetch("CUBIN"), fetch("ProgramLog").decode()


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100, 120])
def test_accesses_are_128_bits_wide_and_nothing_spills(architecture, tmp_path):
    cubin = tmp_path / "kernel.cubin"
    cubin.write_bytes(compile_cubin(CUDA_13, architecture)[0])
    sass = subprocess.run(
        [CUDA_13 / "bin" / "cuobjdump", "-sass", "-res-usage", "-fun", "p2ptree_collective", cubin],
        env=os.environ | {"NVDISASM_PATH": str(CUDA_13 / "bin")},
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    assert len(re.findall(r"\bLDG\.E\.128", sass)) >= 8 and len(re.findall(r"\bSTG\.E\.128", sass)) >= 8
    assert set(re.findall(r"STACK:(\d+)", sass)) == {"0"}
    assert not re.findall(r"\b(?:LDL|STL)\b", sass)
    assert "CCTL.IVALL" in sass, "an acquire must drop stale cache lines"


@pytest.mark.parametrize("architecture", [60, 70])
def test_cuda_12_compiles_it_for_pascal_and_volta(architecture):
    cubin, log = compile_cubin(CUDA_12, architecture, "--ptxas-options=-v")
    assert b"p2ptree_collective" in cubin
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
