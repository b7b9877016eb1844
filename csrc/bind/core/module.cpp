// The pybind11 module: turns Python arguments into TensorViews and scalars, makes the tensors'
// device current, and calls a function that a family exported. It is the only file that sees
// Python, and is the same for every family and vendor, so it is compiled once.
#include <ATen/dlpack.h>  // the plain DLPack header, which torch ships
#include <pybind11/pybind11.h>

#include <bitset>
#include <forward_list>
#include <utility>

#include "host/call.h"
#include "host/overlap.h"
#include "host/runtime.h"

namespace py = pybind11;

namespace aiter_like {
namespace {

// Set once, by `initialize`.
PyTypeObject* tensor_type;
const DLPackExchangeAPI* dlpack;
std::span<uint64_t> fault_words;  // see jit/faults.py
int graphs_word;
py::handle faults, record_writes;
py::handle is_grad_enabled, has_function_mode, any_requires_grad, increment_version;
py::handle is_jit_tracing, forward_ad_names, dual_level_name;
const PyGetSetDef* requires_grad;

// Takes the result of a plain call. On every op's path, pybind11's way of calling would be felt.
bool is_true(PyObject* answer) {
  if (!answer) throw py::error_already_set();
  const bool result = answer == Py_True;
  Py_DECREF(answer);
  return result;
}

bool ask(py::handle function) { return is_true(PyObject_CallNoArgs(function.ptr())); }

DType to_dtype(DLDataType type) {
  if (type.lanes == 2 && type.code == kDLFloat4_e2m1fn) return DType::kE2M1x2;
  if (type.lanes != 1) return DType::kOther;
  switch (type.code << 8 | type.bits) {
    case kDLBool << 8 | 8: return DType::kBool;
    case kDLUInt << 8 | 8: return DType::kU8;
    case kDLInt << 8 | 8: return DType::kI8;
    case kDLInt << 8 | 16: return DType::kI16;
    case kDLInt << 8 | 32: return DType::kI32;
    case kDLInt << 8 | 64: return DType::kI64;
    case kDLFloat << 8 | 16: return DType::kF16;
    case kDLBfloat << 8 | 16: return DType::kBF16;
    case kDLFloat << 8 | 32: return DType::kF32;
    case kDLFloat << 8 | 64: return DType::kF64;
    case kDLFloat8_e4m3fn << 8 | 8: return DType::kE4M3;
    case kDLFloat8_e4m3fnuz << 8 | 8: return DType::kE4M3Fnuz;
    case kDLFloat8_e5m2 << 8 | 8: return DType::kE5M2;
    case kDLFloat8_e5m2fnuz << 8 | 8: return DType::kE5M2Fnuz;
    case kDLFloat8_e8m0fnu << 8 | 8: return DType::kE8M0;
    default: return DType::kOther;
  }
}

bool is_gpu(DLDevice device) {
  return device.device_type == kDLCUDA || device.device_type == kDLROCM;
}

bool is_host(DLDevice device) {
  const DLDeviceType type = device.device_type;
  return type == kDLCPU || type == kDLCUDAHost || type == kDLROCMHost;
}

std::string device_text(DLDevice device) {
  return is_gpu(device) ? concat("cuda:", device.device_id) : "cpu";
}

// One of a call's tensors, and the bytes from its first to its last.
struct Operand {
  PyObject* object;
  const TensorView* view;
  size_t parameter;
  intptr_t begin, end;
};

// Reads one call's arguments, and holds them all to the first tensor's device.
class Reader {
 public:
  Reader(const char* op, size_t parameters) : op_(op) { operands_.reserve(parameters); }

  DLDevice device() const { return device_; }
  std::span<const Operand> operands() const { return operands_; }

  void read(py::handle object, size_t index, const char* name, Parameter parameter, Argument& out) {
    out.present = !(parameter.optional && object.is_none());
    if (!out.present) return;
    switch (parameter.kind) {
      case Parameter::kTensor: return read_tensor(object, index, name, out.tensor);
      case Parameter::kTensorList:
        if (!py::isinstance<py::list>(object) && !py::isinstance<py::tuple>(object)) {
          refuse(object, name, "a list of tensors");
        }
        out.tensors = &lists_.emplace_front(PySequence_Fast_GET_SIZE(object.ptr()));
        for (size_t i = 0; TensorView& view : lists_.front()) {
          read_tensor(PySequence_Fast_GET_ITEM(object.ptr(), i++), index, name, view);
        }
        return;
      case Parameter::kInt: return read_scalar(object, name, "an int", out.integer);
      case Parameter::kFloat: return read_scalar(object, name, "a float", out.real);
      case Parameter::kBool: return read_scalar(object, name, "a bool", out.flag);
      case Parameter::kText:
        std::string_view text;
        read_scalar(object, name, "a str", text);
        out.text = text.data(), out.text_bytes = text.size();
    }
  }

 private:
  static bool is_tensor(py::handle object) { return PyObject_TypeCheck(object.ptr(), tensor_type); }

  [[noreturn]] void refuse(py::handle object, const char* name, const char* expected) const {
    throw TypeError(
        concat(op_, ": ", name, " must be ", expected, ", got ", Py_TYPE(object.ptr())->tp_name));
  }

  // A tensor is no scalar here: reading its value would synchronise with the device.
  template <class T>
  void read_scalar(py::handle object, const char* name, const char* expected, T& out) const {
    if constexpr (std::is_same_v<T, double>) {
      if (PyFloat_CheckExact(object.ptr())) return void(out = PyFloat_AS_DOUBLE(object.ptr()));
    } else if constexpr (std::is_same_v<T, int64_t>) {
      int overflow = !PyLong_CheckExact(object.ptr());
      if (!overflow) out = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
      if (!overflow) return;
    } else if constexpr (std::is_same_v<T, bool>) {
      if (PyBool_Check(object.ptr())) return void(out = object.ptr() == Py_True);
    }
    if (object.is_none() || is_tensor(object)) refuse(object, name, expected);
    try {
      out = object.cast<T>();
    } catch (const py::cast_error&) {
      refuse(object, name, expected);
    }
  }

  void read_tensor(py::handle object, size_t index, const char* name, TensorView& view) {
    if (!is_tensor(object)) refuse(object, name, "a tensor");
    view.op = op_;
    view.name = name;
    DLTensor tensor;
    const bool is_dense = dlpack->dltensor_from_py_object_no_sync(object.ptr(), &tensor) == 0;
    if (!is_dense || !(is_gpu(tensor.device) || is_host(tensor.device))) {
      PyErr_Clear();
      const std::string device = py::str(object.attr("device"));
      check(view)
          .require(device == "cpu" || device.starts_with("cuda"), "be on a GPU or the CPU, got ",
                   device)
          .require(false, "be a dense tensor with storage, got ",
                   std::string(py::str(object.attr("layout"))));
    }
    if (is_host(tensor.device)) tensor.device = {kDLCPU, 0};
    check(view).require(tensor.ndim < TensorView::kMaxRank, "have fewer than ",
                        TensorView::kMaxRank, " axes, got ", tensor.ndim);
    view.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
    view.dtype = to_dtype(tensor.dtype);
    view.item_bytes = tensor.dtype.bits * tensor.dtype.lanes / 8;
    view.rank = tensor.ndim;
    int64_t last = 0;  // may be anything for an empty tensor, which `overlap` then clears
    for (int axis = 0; axis < view.rank; ++axis) {
      view.shape[axis] = tensor.shape[axis], view.strides[axis] = tensor.strides[axis];
      last += (tensor.shape[axis] - 1) * tensor.strides[axis];
    }
    const intptr_t begin = intptr_t(view.data);
    operands_.push_back({object.ptr(), &view, index, begin, begin + (last + 1) * view.item_bytes});
    check(view).require(tensor.data || view.numel() == 0, "have storage, got a fake tensor");
    // DLPack drops a lazy negation. Only `z.conj().imag` makes one, and it never has stride 1.
    if (tensor.dtype.code == kDLFloat && (view.rank == 0 || view.stride(-1) != 1)) {
      check(view).require(!object.attr("is_neg")().cast<bool>(),
                          "not be lazily negated: call resolve_neg() on it");
    }

    if (!first_name_) {
      first_name_ = name;
      device_ = tensor.device;
    } else if (tensor.device.device_type != device_.device_type ||
               tensor.device.device_id != device_.device_id) {
      check(view).require(false, "be on ", device_text(device_), " like ", first_name_, ", got ",
                          device_text(tensor.device));
    }
  }

  const char* op_;
  const char* first_name_ = nullptr;
  DLDevice device_{kDLCPU, 0};
  std::vector<Operand> operands_;
  std::forward_list<std::vector<TensorView>> lists_;
};

struct OutOfMemoryError : std::runtime_error {
  using runtime_error::runtime_error;
};

// Gives its memory back after the launches. torch then reuses it only later on the same stream.
class TorchScratch final : public ScratchAllocator {
 public:
  explicit TorchScratch(DLDevice device) : device_(device) {}
  TorchScratch(const TorchScratch&) = delete;

  ~TorchScratch() {
    for (DLManagedTensorVersioned* tensor : std::span(held_, count_)) tensor->deleter(tensor);
  }

  char* allocate(int64_t bytes) override {
    if (count_ == std::size(held_)) runtime::fail("allocate scratch", "a call asked too often");
    DLTensor like{.device = device_, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &bytes};
    std::string error;
    const auto keep = [](void* to, const char*, const char* message) {
      *static_cast<std::string*>(to) = message;
    };
    if (dlpack->managed_tensor_allocator(&like, &held_[count_], &error, keep) != 0) {
      if (error.find("out of memory") != error.npos) throw OutOfMemoryError(error);
      runtime::fail("allocate scratch", error.c_str());
    }
    const DLTensor& tensor = held_[count_++]->dl_tensor;
    return static_cast<char*>(tensor.data) + tensor.byte_offset;
  }

 private:
  DLDevice device_;
  DLManagedTensorVersioned* held_[8];
  size_t count_ = 0;
};

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : previous_(runtime::current_device()), device_(device) {
    if (device_ != previous_) runtime::set_device(device_);
  }
  ~DeviceGuard() {
    try {
      if (device_ != previous_) runtime::set_device(previous_);
    } catch (const std::runtime_error&) {  // a lost device fails the caller's next call
    }
  }

 private:
  int previous_, device_;
};

py::object take_fault(size_t index) {
  const uint64_t word = __atomic_exchange_n(&fault_words[index], 0, __ATOMIC_RELAXED);
  if (!word) return py::none();
  const auto& site = *reinterpret_cast<const FaultSite*>(word % (1ull << Fault::kDetailShift));
  const py::handle type =
      site.kind == FaultSite::kIndexError ? PyExc_IndexError : PyExc_TimeoutError;
  return type(py::str(site.message).format(word >> Fault::kDetailShift));
}

bool holds_fault(int word) { return __atomic_load_n(&fault_words[word], __ATOMIC_RELAXED); }

// What jit/faults.py knows of the calling thread. A thread that Python did not start is a new one
// to Python each time it enters.
struct Caller {
  uint64_t thread = 0;
  int word;
  bool has_captured;

  static Caller& current() {
    static thread_local Caller caller;
    const uint64_t thread = PyThreadState_GetID(PyThreadState_Get());
    if (caller.thread != thread) caller = {thread, faults.attr("own_word")().cast<int>(), false};
    return caller;
  }

  // The word for kernels launched now. The default stream, which is null, is never captured.
  int word_for(void* stream) {
    if (!stream || !runtime::is_capturing(stream)) return word;
    if (!std::exchange(has_captured, true)) faults.attr("note_capture")();
    return graphs_word;
  }
};

// An exported function under the names that one Python stub gives it.
struct BoundOp {
  using Set = std::bitset<Export::kMaxParameters>;

  Export function;
  std::string op;
  int gpu;  // whose tensors it takes, or -1 for the CPU's
  std::vector<std::string> names;
  std::vector<size_t> positions;  // of each of those among the function's parameters
  Set written;
  Set in_place[Export::kMaxParameters], may_overlap[Export::kMaxParameters];  // each one's partners

  void read(Reader& reader, std::span<PyObject* const> objects, Argument* arguments) const {
    if (objects.size() != names.size()) {
      throw TypeError(concat(op, " takes ", int(names.size()), " arguments"));
    }
    for (size_t i = 0; const size_t at : positions) {
      reader.read(objects[i], i, names[i].c_str(), function.parameters[at], arguments[at]);
      ++i;
    }
  }

  void refuse_overlaps(std::span<const Operand> operands) const {
    for (const Operand& a : operands) {
      if (!written[a.parameter]) continue;
      for (const Operand& b : operands) {
        if (a.end <= b.begin || b.end <= a.begin || (written[b.parameter] && &b >= &a)) continue;
        const bool may_be_same = in_place[a.parameter][b.parameter];
        if (may_overlap[a.parameter][b.parameter]) continue;
        if ((may_be_same && is_same_view(*a.view, *b.view)) || !overlap(*a.view, *b.view)) continue;
        check(*a.view).require(false, "not overlap ", b.view->name,
                               may_be_same ? " unless it is the very same view" : "",
                               ", since it is written, but they share memory");
      }
    }
  }

  py::tuple tuple_of(std::span<const Operand> operands, Set parameters) const {
    size_t count = 0;
    for (const Operand& operand : operands) count += parameters[operand.parameter];
    py::tuple tuple(count);
    count = 0;
    for (const Operand& operand : operands) {
      if (parameters[operand.parameter]) {
        PyTuple_SET_ITEM(tuple.ptr(), count++, Py_NewRef(operand.object));
      }
    }
    return tuple;
  }

  // Each tensor's getter is the quicker way, unless a mode such as `set_default_device` hears it.
  bool needs_gradient(std::span<const Operand> operands) const {
    if (ask(has_function_mode)) {
      return is_true(
          PyObject_CallObject(any_requires_grad.ptr(), tuple_of(operands, ~Set()).ptr()));
    }
    for (const Operand& operand : operands) {
      if (operand.view->dtype <= DType::kI64) continue;  // integers have no gradient
      if (is_true(requires_grad->get(operand.object, requires_grad->closure))) return true;
    }
    return false;
  }

  // Returns false, having done nothing, if the tensors are on another device.
  bool operator()(std::span<PyObject* const> objects) const {
    Caller& caller = Caller::current();
    if (holds_fault(caller.word) || holds_fault(graphs_word)) faults.attr("raise_before")(op);
    if (ask(is_jit_tracing)) {
      throw std::runtime_error(
          concat(op, ": torch.jit.trace cannot record it; use torch.compile or torch.export"));
    }
    if (PyLong_AsLong(PyDict_GetItem(forward_ad_names.ptr(), dual_level_name.ptr())) >= 0)
      throw std::runtime_error(concat(op, ": it has no derivative, so forward-mode AD is refused"));
    Argument arguments[Export::kMaxParameters];
    Reader reader(op.c_str(), names.size());
    read(reader, objects, arguments);
    if ((is_gpu(reader.device()) ? reader.device().device_id : -1) != gpu) return false;
    const std::span<const Operand> operands = reader.operands();
    refuse_overlaps(operands);

    const py::tuple outputs = tuple_of(operands, written);
    if (ask(is_grad_enabled) && needs_gradient(operands)) {
      record_writes(op, outputs, tuple_of(operands, ~Set()));
    }
    launch(reader, arguments, caller);
    is_true(PyObject_CallOneArg(increment_version.ptr(), outputs.ptr()));
    return true;
  }

  void launch(const Reader& reader, const Argument* arguments, Caller& caller) const {
    const auto [type, device] = reader.device();
    if (device >= runtime::kMaxDevices) runtime::fail("use the GPU", "its index is 64 or more");
    const DeviceGuard guard(device);
    void* stream = nullptr;
    if (type != kDLCPU && dlpack->current_work_stream(type, device, &stream) != 0) {
      throw py::error_already_set();
    }
    static struct {
      int compute_units;
      void* fault_words;
    } devices[runtime::kMaxDevices];
    auto& facts = devices[device];
    if (!facts.fault_words) {
      facts = {runtime::compute_units(device),
               runtime::map_host_memory(fault_words.data(), fault_words.size_bytes())};
    }
    uint64_t* word = static_cast<uint64_t*>(facts.fault_words) + caller.word_for(stream);

    TorchScratch scratch(reader.device());
    const py::gil_scoped_release release;
    function.invoke(Call(op.c_str(), {stream, device, facts.compute_units}, word, scratch),
                    arguments);
  }
};

void translate(std::exception_ptr error) {
  try {
    std::rethrow_exception(error);
  } catch (const ValueError& e) {
    py::set_error(PyExc_ValueError, e.what());
  } catch (const TypeError& e) {
    py::set_error(PyExc_TypeError, e.what());
  } catch (const OutOfMemoryError& e) {
    py::set_error(py::module_::import("torch").attr("OutOfMemoryError"), e.what());
  }
}

// Python calls this directly: pybind11's dispatch would copy the arguments twice.
PyObject* call_bound_op(PyObject* capsule, PyObject* const* objects, Py_ssize_t count) {
  try {
    const auto& op = *static_cast<BoundOp*>(PyCapsule_GetPointer(capsule, nullptr));
    return PyBool_FromLong(op({objects, size_t(count)}));
  } catch (py::error_already_set& e) {
    e.restore();
  } catch (const std::exception& e) {
    try {
      translate(std::current_exception());
    } catch (const std::exception&) {
      py::set_error(PyExc_RuntimeError, e.what());
    }
  }
  return nullptr;
}

// Where the function has the stub's `index`-th parameter.
size_t position_in(const Export& function, const std::string& name, size_t index) {
  if (!*function.declaration) return index;
  const std::string all = concat(function.declaration, ",");
  const size_t at = all.find(concat(" ", name, ","));
  if (at == all.npos) throw TypeError(concat(function.name, " has no parameter ", name));
  return std::count(all.begin(), all.begin() + at, ',');
}

py::object bind(const std::string& function, const std::string& op, const py::list& names,
                const py::iterable& written, const py::iterable& in_place,
                const py::iterable& may_overlap, int gpu) {
  for (const Export& candidate : exports()) {
    if (candidate.name != function) continue;
    if (candidate.parameters.size() != names.size()) {
      throw TypeError(concat(op, ": the stub has ", int(names.size()), " parameters but ", function,
                             " has ", int(candidate.parameters.size())));
    }
    auto* bound = new BoundOp{candidate, op, gpu};  // never freed: fault sites point into it
    for (py::handle name : names) {
      bound->names.push_back(name.cast<std::string>());
      bound->positions.push_back(
          position_in(candidate, bound->names.back(), bound->positions.size()));
    }
    const auto index = [&](py::handle name) { return names.attr("index")(name).cast<size_t>(); };
    const auto join = [&](const py::iterable& pairs, BoundOp::Set* partners) {
      for (py::handle pair : pairs) {
        const size_t a = index(pair[py::int_(0)]), b = index(pair[py::int_(1)]);
        partners[a][b] = partners[b][a] = true;
      }
    };
    for (py::handle name : written) bound->written[index(name)] = true;
    join(in_place, bound->in_place);
    join(may_overlap, bound->may_overlap);
    static PyMethodDef method{"op", reinterpret_cast<PyCFunction>(call_bound_op), METH_FASTCALL};
    return py::reinterpret_steal<py::object>(PyCFunction_New(&method, py::capsule(bound).ptr()));
  }
  throw ValueError(concat(op, ": the module has no AL_EXPORT(", function, ")"));
}

void initialize(py::handle torch, py::handle faults_module, py::handle record) {
  const py::object tensor = torch.attr("Tensor"), core = torch.attr("_C");
  dlpack = tensor.attr("__dlpack_c_exchange_api__").cast<py::capsule>();
  if (dlpack->header.version.major != DLPACK_MAJOR_VERSION) {
    runtime::fail("load its module", "torch has another major version of DLPack; clear the cache");
  }
  tensor_type = reinterpret_cast<PyTypeObject*>(tensor.ptr());
  faults = faults_module.inc_ref();
  record_writes = record.inc_ref();
  const py::buffer_info words = faults.attr("words").cast<py::buffer>().request(true);
  fault_words = {static_cast<uint64_t*>(words.ptr), size_t(words.size)};
  graphs_word = faults.attr("GRAPHS").cast<int>();
  const auto keep = [](py::object function) { return function.release(); };
  is_grad_enabled = keep(core.attr("is_grad_enabled"));
  any_requires_grad = keep(core.attr("_any_requires_grad"));
  has_function_mode = keep(core.attr("_is_torch_function_mode_enabled"));
  const py::object getter = core.attr("TensorBase").attr("requires_grad");
  if (!Py_IS_TYPE(getter.ptr(), &PyGetSetDescr_Type)) {
    runtime::fail("load its module", "torch's requires_grad is not a native attribute");
  }
  requires_grad = reinterpret_cast<PyGetSetDescrObject*>(getter.ptr())->d_getset;
  increment_version = keep(core.attr("_increment_version"));
  is_jit_tracing = keep(core.attr("_is_tracing"));
  forward_ad_names = keep(torch.attr("autograd").attr("forward_ad").attr("__dict__"));
  dual_level_name = keep(py::str("_current_level"));
  forward_ad_names[dual_level_name].cast<int>();  // throws if torch no longer keeps it there
}

}  // namespace
}  // namespace aiter_like

PYBIND11_MODULE(native, module) {
  py::register_local_exception_translator(aiter_like::translate);
  module.def("initialize", aiter_like::initialize);
  module.def("bind", aiter_like::bind, py::arg("function"), py::arg("op"), py::arg("names"),
             py::arg("written") = py::tuple(), py::arg("in_place") = py::tuple(),
             py::arg("may_overlap") = py::tuple(), py::arg("gpu") = -1);
  module.def("take_fault", aiter_like::take_fault);
}
