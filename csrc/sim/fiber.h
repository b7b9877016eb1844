// A thread of control with its own guarded stack. ucontext starts it; after that, switching is a
// setjmp and a longjmp, which unlike swapcontext make no system call.
#pragma once

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <new>

#ifdef AL_SANITIZED
#include <sanitizer/asan_interface.h>
#endif

namespace sim {

// Memory between two regions that fault when touched. It is never freed.
struct Guarded {
  static constexpr size_t kGuardBytes = 256 << 10;  // a multiple of every page size

  char* begin;
  char* end;

  explicit Guarded(size_t bytes) {
    void* all = mmap(nullptr, bytes + 2 * kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (all == MAP_FAILED) throw std::bad_alloc();
    begin = static_cast<char*>(all) + kGuardBytes;
    end = begin + bytes;
    if (mprotect(begin, bytes, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  }
};

class Fiber {
 public:
  static constexpr size_t kStackBytes = 256 << 10;

  Fiber() = default;  // stands for the host thread that switches away from it
  explicit Fiber(void (*body)()) : body_(body), stack_(Guarded(kStackBytes).begin) { restart(); }

  // Drops whatever it was doing: the next switch to it enters its body afresh.
  void restart() { started_ = false; }

  // Returns when some fiber switches back to this one.
  [[gnu::noinline]] void switch_to(Fiber& next) {
    if (_setjmp(registers_) != 0) return arrived(fake_stack_);
    previous = this;
#ifdef AL_SANITIZED
    __sanitizer_start_switch_fiber(&fake_stack_, next.stack_, next.stack_bytes_);
#endif
    if (next.started_) _longjmp(next.registers_, 1);
    next.start();
  }

 private:
  static inline Fiber* previous;
  static inline Fiber* starting;

  // AddressSanitizer tells us the host thread's stack only once we have left it.
  static void arrived([[maybe_unused]] void* fake_stack) {
#ifdef AL_SANITIZED
    __sanitizer_finish_switch_fiber(fake_stack, &previous->stack_, &previous->stack_bytes_);
#endif
  }

  // It never returns, so a sanitizer's red zones in its frame would never be cleared.
  [[gnu::no_sanitize_address, gnu::noinline]] void start() {
    static ucontext_t context;
    started_ = true;
    starting = this;
    getcontext(&context);
    context.uc_stack = {.ss_sp = const_cast<void*>(stack_), .ss_flags = 0, .ss_size = kStackBytes};
    makecontext(&context, [] { arrived(starting->fake_stack_), starting->body_(); }, 0);
    setcontext(&context);
  }

  void (*body_)() = nullptr;
  const void* stack_ = nullptr;
  size_t stack_bytes_ = kStackBytes;
  void* fake_stack_ = nullptr;  // where AddressSanitizer keeps locals, to see uses after return
  bool started_ = true;
  jmp_buf registers_;
};

}  // namespace sim
