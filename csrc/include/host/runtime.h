// What host code asks of a GPU runtime. Each vendor tree implements it in its `runtime` file.
#pragma once

#include <cstddef>

namespace aiter_like::runtime {

constexpr int kMaxDevices = 64;

int current_device();
void set_device(int device);
int compute_units(int device);
bool is_capturing(void* stream);

// Makes host memory writable by kernels on the current device, and returns its address there.
// It may be called again for the same memory, and while a graph is being captured.
void* map_host_memory(void* memory, size_t bytes);

// Raises RuntimeError.
[[noreturn]] void fail(const char* action, const char* reason);

}  // namespace aiter_like::runtime
