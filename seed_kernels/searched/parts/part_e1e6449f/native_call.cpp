// The host's whole share of a call that is one launch of kernel(input, h, tau), with a block for each matrix.
// It includes few of torch's headers, so that it builds in seconds.
#include <Python.h>

#include <ATen/core/TensorBase.h>

PyObject *THPVariable_Wrap(const at::TensorBase &);  // from libtorch_python

namespace {

// cuLaunchKernel
using Launch = int (*)(void *function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared,
                       void *queue, void **arguments, void **extra);

struct Plan {
  Launch launch;
  void *function;
  int threads;
  int64_t batch, n;
  c10::Device device;
  PyObject *allocate;  // returns a new slab: a flat tensor with room for the outputs of one call or more
  PyObject *general;   // takes the inputs that the kernel cannot
  at::TensorBase slab;
  int64_t used = 0;  // of the slab's elements. None is handed out twice.
};

PyObject *impl_attribute;

// Null, with Python's error set, if this is no tensor.
c10::TensorImpl *impl_of(PyObject *tensor) {
  PyObject *address = PyObject_GetAttr(tensor, impl_attribute);
  if (!address) return nullptr;
  void *impl = PyLong_AsVoidPtr(address);
  Py_DECREF(address);
  return static_cast<c10::TensorImpl *>(impl);
}

bool renew_slab(Plan &plan) {
  PyObject *slab = PyObject_CallNoArgs(plan.allocate);
  if (!slab) return false;
  c10::TensorImpl *impl = impl_of(slab);
  if (impl) {
    plan.slab = at::TensorBase(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
    plan.used = 0;
  }
  Py_DECREF(slab);
  return impl != nullptr;
}

// The slab's next piece, as a Python tensor.
PyObject *cut(Plan &plan, c10::IntArrayRef sizes) {
  const auto piece = at::detail::make_tensor_base<c10::TensorImpl>(
      c10::Storage(plan.slab.storage()), plan.slab.key_set(), plan.slab.dtype());
  piece.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  piece.unsafeGetTensorImpl()->set_storage_offset(plan.used);
  plan.used += piece.numel();
  return THPVariable_Wrap(piece);
}

PyObject *factor(PyObject *capsule, PyObject *data) try {
  Plan &plan = *static_cast<Plan *>(PyCapsule_GetPointer(capsule, nullptr));
  const int64_t batch = plan.batch, n = plan.n;
  const c10::TensorImpl *input = impl_of(data);
  if (!input) return nullptr;
  if (!input->is_contiguous() || input->device() != plan.device) return PyObject_CallOneArg(plan.general, data);
  if (plan.used + batch * n * (n + 1) > plan.slab.numel() && !renew_slab(plan)) return nullptr;

  const void *source = input->data();
  float *h = static_cast<float *>(plan.slab.mutable_data_ptr()) + plan.used, *tau = h + batch * n * n;
  void *arguments[] = {&source, &h, &tau};
  if (plan.launch(plan.function, batch, 1, 1, plan.threads, 1, 1, 0, nullptr, arguments, nullptr))
    return PyObject_CallOneArg(plan.general, data);  // such as when another device is current
  PyObject *h_tensor = cut(plan, {batch, n, n}), *tau_tensor = cut(plan, {batch, n});
  return Py_BuildValue("NN", h_tensor, tau_tensor);
} catch (const std::exception &error) {
  PyErr_SetString(PyExc_RuntimeError, error.what());
  return nullptr;
}

void release(PyObject *capsule) {
  Plan *plan = static_cast<Plan *>(PyCapsule_GetPointer(capsule, nullptr));
  Py_DECREF(plan->allocate);
  Py_DECREF(plan->general);
  delete plan;
}

// bind(like, address of cuLaunchKernel, kernel's handle, threads, allocate, general) returns `factor` for
// FP32 tensors of the shape of `like`.
PyObject *bind(PyObject *, PyObject *arguments) {
  static PyMethodDef definition = {"factor", factor, METH_O, nullptr};
  PyObject *like, *allocate, *general;
  unsigned long long launch, function;
  int threads;
  if (!PyArg_ParseTuple(arguments, "OKKiOO", &like, &launch, &function, &threads, &allocate, &general)) return nullptr;
  const c10::TensorImpl *impl = impl_of(like);
  if (!impl) return nullptr;
  Py_INCREF(allocate);
  Py_INCREF(general);
  Plan *plan = new Plan{reinterpret_cast<Launch>(launch), reinterpret_cast<void *>(function), threads,
                        impl->size(0), impl->size(1), impl->device(), allocate, general};
  PyObject *capsule = PyCapsule_New(plan, nullptr, release);
  if (!capsule) return nullptr;
  PyObject *bound = PyCFunction_New(&definition, capsule);
  Py_DECREF(capsule);
  return bound;
}

}  // namespace

PyMODINIT_FUNC PyInit_qr_native_call() {
  static PyMethodDef methods[] = {{"bind", bind, METH_VARARGS, nullptr}, {}};
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "qr_native_call", nullptr, -1, methods};
  impl_attribute = PyUnicode_InternFromString("_cdata");
  return impl_attribute ? PyModule_Create(&module) : nullptr;
}