/* What a translated kernel and the stand-in know of each other. Plain C, which compiles fastest. */
#pragma once
#ifdef __cplusplus
extern "C" {
#endif

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long s64;

/* The generic address of a block's shared memory. No host mapping can be there. */
#define PTX_SHARED_BASE 0x5a00000000000000ul

/* An access is described by one word: its size in bytes, these flags, and from bit 16 a number for
   the instruction, under which the allocation that it last touched is remembered. */
enum {
  PTX_SIZE = 0x1f,
  PTX_STRONG = 0x20, /* Relaxed, volatile or stronger. */
  PTX_ACQUIRE = 0x40,
  PTX_RELEASE = 0x80,
  PTX_SYSTEM = 0x100, /* System scope; without it, one GPU. */
  PTX_UNCACHED = 0x200,
  PTX_SITE_SHIFT = 16
};
enum { PTX_NEAREST, PTX_TOWARD_ZERO, PTX_DOWN, PTX_UP };

typedef struct { u64 low, high; } PtxBits;
typedef struct { u32 value, ballot, lanes; } PtxExchange;
typedef struct { u32 yes, all; } PtxVotes;

typedef struct {
  u32 tid[3], ntid[3], ctaid[3], nctaid[3];
  u32 laneid, warpid, smid, nsmid, dynamic_smem_size;
  const u64* variables; /* The addresses of the module's variables. */
} PtxThread;

typedef struct { u32 offset, size; } PtxParameter;
typedef struct { const char* name; u64 size; const u8* initial; u64 initial_size; } PtxVariable;

typedef struct {
  void (*run)(PtxThread*, u8* parameters);
  const PtxParameter* parameters;
  const PtxVariable* variables;
  u32 parameter_count, variable_count, shared_bytes, local_bytes, max_threads;
  u32 polls;      /* It may wait for another block, so its blocks have to run side by side. */
  u32 cooperates; /* Its threads may communicate. */
} PtxKernel;

PtxBits ptx_load(PtxThread*, u64 address, u32 how);
void ptx_store(PtxThread*, u64 address, u32 how, u64 low, u64 high);
u64 ptx_atomic(PtxThread*, u64 address, u32 how, u64 (*update)(u64 old, u64 b, u64 c), u64 b, u64 c);
void ptx_fence(PtxThread*, u32 how);

/* A count of 0 is the whole block. Returns how many of the threads voted, and how many voted yes. */
PtxVotes ptx_barrier(PtxThread*, u32 id, u32 count, u32 waits, u32 vote);
void ptx_warp_barrier(PtxThread*, u32 mask);
/* Gives the value of the source lane, and a ballot of the lanes whose value is not 0. */
PtxExchange ptx_exchange(PtxThread*, u32 mask, u32 value, u32 source_lane);
void ptx_sleep(PtxThread*);
u64 ptx_clock(PtxThread*);
__attribute__((noreturn)) void ptx_exit(PtxThread*);
__attribute__((noreturn)) void ptx_trap(PtxThread*, u32 is_assertion);

/* Rounds to a 16-bit format with that many bits of fraction: 10 for f16 and 7 for bf16. */
u16 ptx_narrow(double value, int fraction_bits, int rounding);
float ptx_widen_f16(u16 bits);
/* One operation (+ * / f for fma, s for sqrt, c to convert) in float or double, rounded as asked. */
double ptx_rounded(int operation, int is_double, int rounding, long double a, double b, double c);

#ifdef __cplusplus
}
#endif
