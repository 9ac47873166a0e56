"""Real CuPy programs and hand-written kernels give NumPy's answers."""

import ml_dtypes
import numpy as np
import pytest
import virtual


def simple_cupy_program():
    import cupy as cp

    host = np.random.default_rng(1).normal(size=(37, 53)).astype("f4") * 100
    x = cp.asarray(host)
    np.testing.assert_array_equal((x * 2 - x / 3).get(), host * 2 - host / 3)
    np.testing.assert_array_equal(x.T[::2, 1::3].copy().get(), host.T[::2, 1::3])
    np.testing.assert_array_equal(x.astype("i2").get(), host.astype("i2"))
    np.testing.assert_array_equal((x.astype("i8") // 7).get(), host.astype("i8") // 7)
    np.testing.assert_allclose(x.sum(axis=0).get(), host.sum(axis=0), atol=1e-2)
    np.testing.assert_allclose(cp.exp(x / 100).get(), np.exp(host / 100), rtol=1e-6)
    np.testing.assert_allclose(
        cp.sin(x.astype("f8") * 1e9).get(), np.sin(host.astype("f8") * 1e9), atol=1e-14
    )
    assert int((x > 0).sum()) == (host > 0).sum()
    assert float(x.max()) == host.max()
    assert cp.from_dlpack(x).data.ptr == x.data.ptr
    assert int(cp.arange(300_000).sum()) == 299_999 * 150_000
    with cp.cuda.Device(1):
        np.testing.assert_array_equal(x.copy().get(), host)


def test_simple_cupy_program():
    virtual.call("rtx4090x2", simple_cupy_program)


ARITHMETIC = r"""
#include <cuda_fp16.h>
#include <cuda_bf16.h>
struct Pair { char tag; double scale; };
__constant__ int offsets[3] = {5, -6, 7};
__device__ __noinline__ Pair doubled(Pair pair) { return {char(pair.tag + 1), pair.scale * 2}; }

extern "C" __global__ void narrow(const float* x, __half* h, __nv_bfloat16* b, float* wide, float* sums) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  h[i] = __float2half(x[i]);
  b[i] = __float2bfloat16(x[i]);
  wide[i] = __half2float(h[i]);
  asm("add.rn.f32 %0, %1, %1;" : "=f"(sums[3 * i]) : "f"(x[i]));
  sums[3 * i + 1] = x[i] + x[i];
  sums[3 * i + 2] = __fadd_ru(x[i], 1e-30f);
}

extern "C" __global__ void bits(const unsigned long long* x, long long* out, Pair pair) {
  unsigned long long a = x[threadIdx.x];
  unsigned low = a, high = a >> 32, inserted;
  int field, table[16];
  for (int i = 0; i < 16; i++) table[(i + low) % 16] = i;
  asm("bfe.s32 %0, %1, 5, 9;" : "=r"(field) : "r"(low));
  asm("bfi.b32 %0, %1, %2, 4, 8;" : "=r"(inserted) : "r"(high), "r"(low));
  long long results[] = {__popcll(a), __clzll(a), __brev(low), __byte_perm(low, high, 0x7410),
      __funnelshift_l(low, high, 7), (long long)__umul64hi(a, a), (long long)a / (int(high) | 1),
      low % (high | 1), field, inserted, table[high % 16], offsets[low % 3],
      doubled(pair).tag + int(doubled(pair).scale)};
  for (int i = 0; i < 13; i++) out[threadIdx.x * 13 + i] = results[i];
}

extern "C" __global__ void together(int* out, int* total) {
  extern __shared__ int handed[];
  int t = threadIdx.y * blockDim.x + threadIdx.x, sum = t;
  if (t >= 80) return;
  int odd = __syncthreads_count(t % 2);
  if (t >= 64) return;
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  int ballot = __ballot_sync(~0u, t % 4 == 0), above = __shfl_down_sync(~0u, t, 3, 8);
  if (t < 32) {
    handed[t] = sum + t;
    asm volatile("bar.arrive 1, 64;" ::: "memory");
  } else {
    asm volatile("bar.sync 1, 64;" ::: "memory");
    ((int4*)out)[t - 32] = {handed[63 - t], odd, ballot, above};
  }
  atomicAdd(total, t);
}
"""


def kernel(name):
    import cupy as cp

    return cp.RawModule(code=ARITHMETIC).get_function(name)


def floats_round_as_ieee_says():
    import cupy as cp

    random = np.random.default_rng(2)
    x = random.integers(2**32, size=8192, dtype="u4").view("f4")
    x[:4096] = random.integers(-4096, 4096, 4096) * 2.0 ** random.integers(-28, 8, 4096)  # Many are ties.
    x[:4] = 1e-40, np.inf, -0.0, 65520
    x[np.isnan(x)] = 1
    h, b, wide, sums = (cp.empty(n * x.size, t) for n, t in ((1, "f2"), (1, "u2"), (1, "f4"), (3, "f4")))
    kernel("narrow")((64,), (128,), (cp.asarray(x), h, b, wide, sums))
    exact, flushed, upward = sums.get().reshape(-1, 3).T
    with np.errstate(over="ignore"):
        assert h.get().tobytes() == x.astype("f2").tobytes()
        assert b.get().tobytes() == x.astype(ml_dtypes.bfloat16).tobytes()
        assert wide.get().tobytes() == x.astype("f2").astype("f4").tobytes()
        assert exact.tobytes() == (x + x).tobytes()
    assert exact[0] != 0 == flushed[0]
    large = abs(x) > 1
    np.testing.assert_array_equal(upward[large], np.nextafter(x[large], np.float32("inf")))


def integers_match_python():
    import cupy as cp

    def signed(value, bits):
        return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)

    x = np.random.default_rng(3).integers(2**64, size=64, dtype="u8") >> np.arange(64, dtype="u8") // 2
    pair = np.array([(3, 10.0)], np.dtype([("tag", "i1"), ("scale", "f8")], align=True))
    out = cp.empty((64, 13), "i8")
    kernel("bits")((1,), (64,), (cp.asarray(x), out, pair))
    for a, row in zip(x.tolist(), out.get().tolist(), strict=True):
        high, low = divmod(a, 2**32)
        dividend, divisor = signed(a, 64), signed(high, 32) | 1
        assert row == [
            a.bit_count(),
            64 - a.bit_length(),
            int(f"{low:032b}"[::-1], 2),
            low & 0xFFFF | (high & 0xFF) << 16 | high & 0xFF000000,
            (a << 7 >> 32) % 2**32,
            signed(a * a >> 64, 64),
            abs(dividend) // abs(divisor) * (1 if dividend * divisor > 0 else -1),
            low % (high | 1),
            signed(low >> 5, 9),
            low & ~0xFF0 | (high & 0xFF) << 4,
            (high - low) % 16,
            (5, -6, 7)[low % 3],
            24,
        ]


def threads_cooperate():
    import cupy as cp

    out, total = cp.empty((32, 4), "i4"), cp.zeros(1, "i4")
    kernel("together")((1,), (16, 6), (out, total), shared_mem=128)
    expected = [[496 + 63 - t, 40, 0x11111111, t + 3 if t % 8 < 5 else t] for t in range(32, 64)]
    assert out.get().tolist() == expected
    assert total.get()[0] == sum(range(64))


def instructions():
    floats_round_as_ieee_says()
    integers_match_python()
    threads_cooperate()


@pytest.mark.parametrize("capability", ["7.5", "10.0"])
def test_instructions(capability):
    virtual.call("rtx4090x2", instructions, options=["--compute-capability", capability])


FAULTS = r"""
extern "C" __global__ void poke(int* p) { *p = 1; }
extern "C" __global__ void past_shared(int* p, int i) { __shared__ volatile int s[4]; s[i] = 1; *p = s[0]; }
extern "C" __global__ void stuck() {
  if (threadIdx.x < 32) asm volatile("bar.sync 1, 64;"); else asm volatile("bar.sync 2, 64;");
}
extern "C" __global__ void unknown() { asm volatile("pmevent 1;"); }
extern "C" __global__ void spin(volatile int* p) { while (*p) {} }
"""


def ruin_each_gpu():
    import cupy as cp

    runtime, module, statuses, refused = cp.cuda.runtime, cp.RawModule(code=FAULTS), [], []
    on_first = runtime.malloc(64)
    for device, (name, arguments) in enumerate(
        [
            ("poke", lambda own: (own + 64,)),
            ("poke", lambda own: (on_first,)),
            ("poke", lambda own: (own + 2,)),
            ("past_shared", lambda own: (own, np.int32(4))),
            ("stuck", lambda own: ()),
            ("unknown", lambda own: ()),
            ("spin", lambda own: (own,)),
            ("poke", lambda own: (own + 60,)),
        ]
    ):
        runtime.setDevice(device)
        try:
            module.get_function(name)((1,), (64,), arguments(runtime.malloc(64)))
        except cp.cuda.driver.CUDADriverError:
            refused.append(name)
        try:
            runtime.deviceSynchronize()
            statuses.append(0)
        except runtime.CUDARuntimeError as error:
            statuses.append(error.status)
            with pytest.raises(runtime.CUDARuntimeError, match=str(error).split(":")[0]):
                runtime.malloc(1)
    assert statuses == [700, 700, 716, 700, 719, 218, 702, 0]
    assert refused == ["unknown"]


def test_a_faulty_kernel_ruins_only_its_own_gpu_and_unknown_ptx_is_named():
    source = f"import runpy; runpy.run_path({__file__!r})['ruin_each_gpu']()"
    assert "cannot run `pmevent 1`" in virtual.script("dgx1-v100", source, options="--display 6").stderr
