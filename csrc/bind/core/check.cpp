#include "host/check.h"

#include <algorithm>
#include <cstdio>

namespace aiter_like {
namespace {

template <class Range>
std::string join(const Range& items, const char* last_separator = ", ") {
  std::string text;
  size_t left = std::size(items);
  for (const auto& item : items) {
    text += to_text(item);
    if (--left) text += left == 1 ? last_separator : ", ";
  }
  return text;
}

std::string shape_text(const TensorView& t) { return "[" + join(std::span(t.shape, t.rank)) + "]"; }

std::string layout_text(const TensorView& t) {
  return concat("shape ", shape_text(t), " with strides [", join(std::span(t.strides, t.rank)),
                "]");
}

}  // namespace

std::string to_text(DType dtype) {
  switch (dtype) {
    case DType::kBool: return "bool";
    case DType::kU8: return "uint8";
    case DType::kI8: return "int8";
    case DType::kI16: return "int16";
    case DType::kI32: return "int32";
    case DType::kI64: return "int64";
    case DType::kF16: return "float16";
    case DType::kBF16: return "bfloat16";
    case DType::kF32: return "float32";
    case DType::kF64: return "float64";
    case DType::kE4M3: return "float8_e4m3fn";
    case DType::kE4M3Fnuz: return "float8_e4m3fnuz";
    case DType::kE5M2: return "float8_e5m2";
    case DType::kE5M2Fnuz: return "float8_e5m2fnuz";
    case DType::kE8M0: return "float8_e8m0fnu";
    case DType::kE2M1x2: return "float4_e2m1fn_x2";
    default: return "another dtype";
  }
}

std::string to_text(double value) {
  char text[32];
  std::snprintf(text, sizeof text, "%g", value);
  return text;
}

std::string to_text(Dim dim) {
  if (!dim.name) return to_text(dim.size);
  return dim.size < 0 ? dim.name : concat(dim.name, "=", dim.size);
}

bool has_dense_rows(const TensorView& t, int alignment) {
  if (t.numel() == 0) return true;
  if (t.rank > 0 && t.size(-1) > 1 && t.stride(-1) != 1) return false;
  int64_t starts = reinterpret_cast<intptr_t>(t.data);
  for (int axis = 0; axis < t.rank - 1; ++axis) {
    if (t.shape[axis] > 1) starts |= t.strides[axis] * t.item_bytes;
  }
  return (starts & (alignment * t.item_bytes - 1)) == 0;
}

std::string Check::must(const std::string& requirement) const {
  return concat(tensor_.op, ": ", tensor_.name, " must ", requirement);
}

const Check& Check::shape(std::initializer_list<Dim> expected) const {
  const auto fits = [](Dim dim, int64_t size) { return dim.size < 0 || dim.size == size; };
  if (std::ranges::equal(expected, std::span(tensor_.shape, tensor_.rank), fits)) return *this;
  return require(false, "have shape [", join(expected), "], got ", shape_text(tensor_));
}

const Check& Check::shape_of(const TensorView& other) const {
  if (std::ranges::equal(std::span(other.shape, other.rank),
                         std::span(tensor_.shape, tensor_.rank))) {
    return *this;
  }
  return require(false, "have the shape of ", other.name, ", ", shape_text(other), ", got ",
                 shape_text(tensor_));
}

const Check& Check::at_least(int axis, Dim least) const {
  if (tensor_.size(axis) >= least) return *this;
  return require(false, "have at least ", least, " entries on axis ", axis, ", got shape ",
                 shape_text(tensor_));
}

const Check& Check::one_element() const {
  if (tensor_.numel() == 1) return *this;
  return require(false, "have one element, got shape ", shape_text(tensor_));
}

const Check& Check::dtype(std::span<const DType> allowed) const {
  if (std::ranges::find(allowed, tensor_.dtype) != allowed.end()) return *this;
  throw TypeError(must(concat("have dtype ", join(allowed, " or "), ", got ", tensor_.dtype)));
}

const Check& Check::dense_rows(int alignment) const {
  if (has_dense_rows(tensor_, alignment)) return *this;
  require(has_dense_rows(tensor_, 1), "have stride 1 on its last axis, got ", layout_text(tensor_));
  const int bytes = alignment * tensor_.item_bytes;
  return require(false, "have every row aligned to ", bytes, " bytes, got ", layout_text(tensor_),
                 " starting ", int(reinterpret_cast<uintptr_t>(tensor_.data) % bytes),
                 " bytes past a boundary");
}

const Check& Check::contiguous() const {
  if (tensor_.numel() == 0) return *this;
  int64_t expected = 1;
  for (int axis = tensor_.rank - 1; axis >= 0; expected *= tensor_.shape[axis--]) {
    if (tensor_.shape[axis] > 1 && tensor_.strides[axis] != expected) {
      require(false, "be contiguous, got ", layout_text(tensor_));
    }
  }
  return *this;
}

// Each axis must step over everything that the axes with smaller strides reach.
const Check& Check::writable() const {
  const TensorView& t = tensor_;
  if (t.numel() == 0) return *this;
  for (int axis = 0; axis < t.rank; ++axis) {
    int64_t reach = 0;
    for (int inner = 0; inner < t.rank; ++inner) {
      if (inner != axis && t.strides[inner] <= t.strides[axis]) {
        reach += (t.shape[inner] - 1) * t.strides[inner];
      }
    }
    if (t.shape[axis] > 1 && t.strides[axis] <= reach) {
      require(false, "not overlap itself, since it is written, got ", layout_text(t));
    }
  }
  return *this;
}

}  // namespace aiter_like
