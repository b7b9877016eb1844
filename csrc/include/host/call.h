// One op call, as a binding sees it: every tensor is on one device, and that device is current.
#pragma once

#include <vector>

#include "host/check.h"

namespace aiter_like {

// What a kernel's Fault stands for. Sites are never freed, so any module can raise one.
struct FaultSite {
  enum Kind { kIndexError, kTimeoutError };
  Kind kind;
  std::string message;  // "{}" stands for the detail that the kernel reported
};

class ScratchAllocator {
 public:
  virtual char* allocate(int64_t bytes) = 0;
};

class Call {
 public:
  Call(const char* op, Stream stream, uint64_t* fault_word, ScratchAllocator& allocator)
      : op_(op), stream_(stream), fault_word_(fault_word), allocator_(allocator) {}

  Stream stream(bool overlap_launch = true) const {
    return {stream_.handle, stream_.device, stream_.compute_units, overlap_launch};
  }

  // Uninitialised memory for this call's kernels. It comes from torch's allocator, so it is as safe
  // among streams, threads and graphs as a tensor, at half the cost of making one in Python.
  char* scratch(int64_t bytes) const { return allocator_.allocate(bytes); }

  // Raises ValueError: "<op>: <parts...>".
  template <class... Part>
  void require(bool condition, const Part&... parts) const {
    if (!condition) throw ValueError(concat(op_, ": ", parts...));
  }

  // A count that kernels keep in 32 bits.
  int count(const char* what, int64_t value) const {
    require(value <= kMaxCount, what, " must be at most ", kMaxCount, ", got ", value);
    return int(value);
  }

  // The fault "<op>: <argument> <problem>". `problem` must be a string literal.
  Fault fault(const TensorView& argument, const char* problem,
              FaultSite::Kind kind = FaultSite::kIndexError) const;

  // The bound on `argument`'s entries, which index a table of `size` rows.
  Bound bound(const TensorView& argument, int64_t size, const char* problem) const {
    return {size, fault(argument, problem)};
  }

 private:
  const char* op_;
  Stream stream_;
  uint64_t* fault_word_;
  ScratchAllocator& allocator_;
};

// ---- Exporting a function to Python, with no Python header in the family's own file.

struct Parameter {
  enum Kind { kTensor, kTensorList, kInt, kFloat, kBool, kText } kind;
  bool optional = false;
};

// The member that the parameter's kind names is set. None has a constructor for each call to run.
struct Argument {
  bool present;
  TensorView tensor;
  const std::vector<TensorView>* tensors;
  int64_t integer;
  double real;
  bool flag;
  const char* text;
  size_t text_bytes;
};

template <Parameter::Kind kKind, auto kMember>
struct StoredIn {
  static constexpr Parameter kParameter{kKind};
  static const auto& get(const Argument& argument) { return argument.*kMember; }
};

template <class T>
struct Passing;
template <>
struct Passing<TensorView> : StoredIn<Parameter::kTensor, &Argument::tensor> {};
template <>
struct Passing<std::vector<TensorView>> {
  static constexpr Parameter kParameter{Parameter::kTensorList};
  static const auto& get(const Argument& argument) { return *argument.tensors; }
};
template <>
struct Passing<int64_t> : StoredIn<Parameter::kInt, &Argument::integer> {};
template <>
struct Passing<double> : StoredIn<Parameter::kFloat, &Argument::real> {};
template <>
struct Passing<bool> : StoredIn<Parameter::kBool, &Argument::flag> {};
template <>
struct Passing<std::string_view> {
  static constexpr Parameter kParameter{Parameter::kText};
  static std::string_view get(const Argument& a) { return {a.text, a.text_bytes}; }
};
template <class T>
struct Passing<std::optional<T>> {
  static constexpr Parameter kParameter{Passing<T>::kParameter.kind, true};
  static std::optional<T> get(const Argument& argument) {
    return argument.present ? std::optional<T>(Passing<T>::get(argument)) : std::nullopt;
  }
};

struct Export {
  static constexpr size_t kMaxParameters = 64;

  const char* name;
  const char* declaration;  // of the parameters, if they are bound by name
  std::vector<Parameter> parameters;
  void (*invoke)(const Call&, const Argument*);
};

std::vector<Export>& exports();

template <auto kFunction, class... T>
bool export_function(const char* name, const char* declaration, void (*)(const Call&, T...)) {
  static_assert(sizeof...(T) <= Export::kMaxParameters);
  const auto invoke = [](const Call& call, const Argument* arguments) {
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      kFunction(call, Passing<std::remove_cvref_t<T>>::get(arguments[kIndex])...);
    }(std::index_sequence_for<T...>{});
  };
  exports().push_back(
      {name, declaration, {Passing<std::remove_cvref_t<T>>::kParameter...}, invoke});
  return true;
}

// Makes `void function(const Call&, ...)` available to a `compile_ops` stub of the same name, whose
// parameters are in the same order.
#define AL_EXPORT(function, ...)                    \
  [[maybe_unused]] const bool function##_exported = \
      export_function<function>(#function, "" #__VA_ARGS__, function)

// Begins and exports `void function(const Call& call, ...)`. The stub's parameters are matched with
// these by name, in any order.
#define AL_OP(function, ...)               \
  void function(const Call&, __VA_ARGS__); \
  AL_EXPORT(function, __VA_ARGS__);        \
  void function(const Call& call, __VA_ARGS__)

}  // namespace aiter_like
