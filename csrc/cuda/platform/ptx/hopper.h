// Hopper's asynchronous copies, barriers and warpgroup matrix products. Addresses are in shared
// memory unless they are pointers.
#pragma once

#include <ptx/matrix.h>

namespace aiter_like::ptx {

// ---- Warpgroups.

template <int kRegisters>
AL_DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
AL_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kId, int kThreads>
AL_DEVICE void sync_named() {
  asm volatile("bar.sync %0, %1;" ::"n"(kId), "n"(kThreads) : "memory");
}

AL_DEVICE void sync_named(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Returns whether any of the threads voted yes.
AL_DEVICE bool sync_named_any(int id, int threads, bool vote) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(id), "r"(threads), "r"(uint32_t{vote})
      : "memory");
  return any;
}

// Counts towards a named barrier without waiting at it.
template <int kId, int kThreads>
AL_DEVICE void arrive_named() {
  asm volatile("bar.arrive %0, %1;" ::"n"(kId), "n"(kThreads) : "memory");
}

// ---- mbarrier: a phase ends after `count` arrivals.

AL_DEVICE void mbarrier_init(uint32_t barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

AL_DEVICE void mbarrier_arrive(uint32_t barrier, bool condition = true) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
          barrier),
      "r"(uint32_t{condition})
      : "memory");
}

// Whether the latest phase of this parity has ended.
AL_DEVICE bool mbarrier_test(uint32_t barrier, uint32_t parity) {
  uint32_t ended;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, "
      "p; }"
      : "=r"(ended)
      : "r"(barrier), "r"(parity)
      : "memory");
  return ended;
}

AL_DEVICE void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; "
      "@!p bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// ---- Copies from global memory. Without `exists` they read nothing and write zeros.

// Of what is read only once, L2 fetches more at a time. There is no eviction hint: with one, ptxas
// 13.0 emits an illegal instruction if it finds a uniform term in the shared address.
template <bool kIsReadOnce = false>
AL_DEVICE void copy_16_async(uint32_t to, const void* from, bool exists) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::%3B [%0], [%1], 16, p; "
      "}" ::"r"(to),
      "l"(from), "r"(uint32_t{exists}), "n"(kIsReadOnce ? 256 : 128)
      : "memory");
}

AL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// For all of this thread's groups of copies but the latest kPending.
template <int kPending>
AL_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

AL_DEVICE void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Holds the phase open until this thread's copies have landed. It is not one of the arrivals.
AL_DEVICE void hold_for_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// ---- Matrix products.

// The reverse of ldmatrix.
AL_DEVICE void stmatrix(uint32_t row, const Array<uint32_t, 4>& r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

AL_DEVICE void stmatrix_transposed(uint32_t row, const Array<uint32_t, 4>& r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

// Between ordinary writes to shared memory and a wgmma that reads them.
AL_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int kColumns>
using Accumulator = Array<Floats<kColumns / 4>, 2>;

// Keeps the compiler from moving a use of the registers across this point.
template <int kCount>
AL_DEVICE void pin(Array<Floats<kCount>, 2>& d) {
  AL_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(d[0][i]), "+f"(d[1][i])::"memory");
}

// Keeps the compiler from computing a left operand after this point.
AL_DEVICE void pin(Array<uint32_t, 4>& a) {
  asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

AL_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
AL_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
AL_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// clang-format off
#define AL_D4(j) "+f"(d[0][2 * (j)]), "+f"(d[0][2 * (j) + 1]), "+f"(d[1][2 * (j)]), "+f"(d[1][2 * (j) + 1])
#define AL_D16(j) AL_D4(j), AL_D4(j + 1), AL_D4(j + 2), AL_D4(j + 3)
#define AL_D32(j) AL_D16(j), AL_D16(j + 4)
#define AL_R8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define AL_R16 AL_R8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define AL_R32 AL_R16 ", " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define AL_R40 AL_R32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define AL_R48 AL_R40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define AL_R64 AL_R48 ", " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define AL_R128 AL_R64 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define AL_D64 AL_D32(0), AL_D32(8)
#define AL_D128 AL_D64, AL_D32(16), AL_D32(24)

// d = a b, or with `add` d += a b, for 64 rows and 32 bytes of terms. a is registers or a
// descriptor, and b a descriptor. i0 to i5 are the operand numbers that follow those of d.
#define AL_FROM_REGISTERS(name, X, types, transposes, n, d_text, i0, i1, i2, i3, i4, i5, ...)      \
  AL_DEVICE void name(X, Accumulator<n>& d, const Array<uint32_t, 4>& a, uint64_t b,               \
                      bool add = true) {                                                           \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #i5 ", 0;"                                     \
                 "wgmma.mma_async.sync.aligned.m64n" #n types " {" d_text "}, "                    \
                 "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", p, 1, 1" transposes "; }"    \
                 : __VA_ARGS__                                                                     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(uint32_t{add}));        \
  }
#define AL_FROM_SHARED(name, X, types, transposes, n, d_text, i0, i1, i2, i3, i4, i5, ...)         \
  AL_DEVICE void name(X, Accumulator<n>& d, uint64_t a, uint64_t b, bool add = true) {             \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #i2 ", 0;"                                     \
                 "wgmma.mma_async.sync.aligned.m64n" #n types " {" d_text "}, "                    \
                 "%" #i0 ", %" #i1 ", p, 1, 1" transposes "; }"                                    \
                 : __VA_ARGS__ : "l"(a), "l"(b), "r"(uint32_t{add}));                              \
  }
#define AL_WIDTHS(FORM, ...)                                                                       \
  FORM(__VA_ARGS__, 16, AL_R8, 8, 9, 10, 11, 12, 13, AL_D4(0), AL_D4(1))                           \
  FORM(__VA_ARGS__, 32, AL_R16, 16, 17, 18, 19, 20, 21, AL_D16(0))                                 \
  FORM(__VA_ARGS__, 64, AL_R32, 32, 33, 34, 35, 36, 37, AL_D32(0))                                 \
  FORM(__VA_ARGS__, 80, AL_R40, 40, 41, 42, 43, 44, 45, AL_D32(0), AL_D4(8), AL_D4(9))             \
  FORM(__VA_ARGS__, 96, AL_R48, 48, 49, 50, 51, 52, 53, AL_D32(0), AL_D16(8))                      \
  FORM(__VA_ARGS__, 128, AL_R64, 64, 65, 66, 67, 68, 69, AL_D64)                                   \
  FORM(__VA_ARGS__, 256, AL_R128, 128, 129, 130, 131, 132, 133, AL_D128)
#define AL_16_BIT(FORM, name, transposes)                       \
  AL_WIDTHS(FORM, name, bf16, "k16.f32.bf16.bf16", transposes)  \
  AL_WIDTHS(FORM, name, fp16, "k16.f32.f16.f16", transposes)

// A row in shared memory runs along the terms. In `wgmma_by_rows` a row of b is one term, and in
// `wgmma_by_columns` a row of a is.
AL_16_BIT(AL_FROM_REGISTERS, wgmma, ", 0")
AL_16_BIT(AL_FROM_SHARED, wgmma, ", 0, 0")
AL_16_BIT(AL_FROM_REGISTERS, wgmma_by_rows, ", 1")
AL_16_BIT(AL_FROM_SHARED, wgmma_by_rows, ", 0, 1")
AL_16_BIT(AL_FROM_SHARED, wgmma_by_columns, ", 1, 0")
// A word of a in registers is four e4m3 terms where it would be two 16-bit ones. Sums keep only
// about 14 bits.
AL_WIDTHS(AL_FROM_REGISTERS, wgmma, fp8, "k32.f32.e4m3.e4m3", "")
AL_WIDTHS(AL_FROM_SHARED, wgmma, fp8, "k32.f32.e4m3.e4m3", "")
// clang-format on

}  // namespace aiter_like::ptx
