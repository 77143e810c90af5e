// A "cuda" device for a CPU build of PyTorch. Its memory and kernels are the host's, but autograd
// takes it for a GPU, and so runs its nodes on the engine's device thread.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>

using namespace at;
using std::optional;

namespace {

const Device kDevice(kCUDA, 0);
const DispatchKeySet kKeys(DispatchKey::CUDA);
std::atomic<long> waits{0};  // how often a GPU would have made the host wait
bool has_failed = false;

void wait_for_device() {
  TORCH_CHECK(!has_failed, "CUDA error: device-side assert triggered");
  waits++;
}

// The device, its allocator and its one stream.

struct HostAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = bytes ? aligned_alloc(64, (bytes + 63) / 64 * 64) : nullptr;
    return {data, data, &free, kDevice};
  }
  DeleterFnPtr raw_deleter() const override { return &free; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(to, from, bytes);
  }
} allocator;

struct OneDevice : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kDevice; }
  Device exchangeDevice(Device) const override { return kDevice; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, kDevice); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(kDevice); }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { wait_for_device(); }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, const DeviceIndex) const noexcept override {}
};

c10::impl::DeviceGuardImplRegistrar guard(kCUDA, new OneDevice());
const bool has_allocator = (c10::SetAllocator(kCUDA, &allocator), true);

// The kernels that make and move tensors.

Tensor on_host(const Tensor& tensor) {  // on the same memory
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  auto options = TensorOptions().dtype(tensor.dtype());
  auto* data = const_cast<void*>(tensor.const_data_ptr());
  auto alias = tensor.numel() ? from_blob(data, tensor.sizes(), tensor.strides(), options)
                              : at::empty(tensor.sizes(), options);
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor make_empty(IntArrayRef sizes, optional<ScalarType> dtype, optional<Layout>,
                  optional<Device>, optional<bool>, optional<MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor make_strided(IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> dtype,
                    optional<Layout>, optional<Device>, optional<bool>) {
  auto type = c10::dtype_or_default(dtype);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, type);
}

Tensor on_device(const Tensor& host) {  // a copy
  if (!host.defined()) return host;
  auto dense = host.is_non_overlapping_and_dense() ? host : host.contiguous();
  auto copy = make_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, {}, {});
  on_host(copy).copy_(dense);
  return copy;
}

void grow_to_fit(const Tensor& tensor) {
  size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                   tensor.itemsize(), tensor.storage_offset());
  auto* storage = tensor.storage().unsafeGetStorageImpl();
  if (needed <= storage->nbytes()) return;
  auto larger = allocator.allocate(needed);
  if (storage->nbytes()) memcpy(larger.get(), storage->data(), storage->nbytes());
  storage->set_data_ptr_noswap(std::move(larger));
  storage->set_nbytes(needed);
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<MemoryFormat>) {
  if (tensor.sizes() != sizes) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    grow_to_fit(tensor);
  }
  return tensor;
}

Tensor& copy_into(Tensor& to, const Tensor& from, bool) {
  if (!to.is_cuda()) wait_for_device();
  on_host(to).copy_(on_host(from));
  return to;
}

Scalar read_scalar(const Tensor& tensor) {
  wait_for_device();
  return on_host(tensor).item();
}

Tensor& set_part(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes,
                 IntArrayRef strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  strides.data() ? impl->set_sizes_and_strides(sizes, strides) : impl->set_sizes_contiguous(sizes);
  grow_to_fit(tensor);
  return tensor;
}

Tensor& set_whole(Tensor& tensor, Storage storage) {
  return set_part(tensor, storage, 0, {int64_t(storage.nbytes() / tensor.itemsize())}, {});
}

Tensor& set_like(Tensor& tensor, const Tensor& other) {
  return set_part(tensor, other.storage(), other.storage_offset(), other.sizes(), other.strides());
}

// Every other op runs its CPU kernel.

using Pairs = std::vector<std::pair<Tensor, Tensor>>;  // on the device, and on the host

template <typename Move>
void move_lists(IValue& value, Move move) {
  if (value.isTensorList()) {
    auto tensors = value.toTensorVector();
    for (auto& tensor : tensors) tensor = move(tensor);
    value = tensors;
  } else if (value.isOptionalTensorList()) {
    c10::List<optional<Tensor>> moved;
    for (auto& tensor : value.toOptionalTensorVector())
      moved.push_back(tensor ? optional<Tensor>(move(*tensor)) : tensor);
    value = moved;
  }
}

Tensor as_result(const Tensor& host, const Pairs& given) {
  for (auto& [argument, alias] : given)
    if (host.defined() && alias.is_same(host)) return argument;
  return on_device(host);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& arguments = op.schema().arguments();
  size_t first = stack->size() - arguments.size();
  Pairs given, outs;
  for (size_t index = 0; index < arguments.size(); index++) {
    auto& value = (*stack)[first + index];
    if (value.isTensor()) {
      auto tensor = value.toTensor(), host = on_host(tensor);
      if (arguments[index].is_out() && tensor.is_cuda())  // the kernel may resize it
        outs.push_back({tensor, host = host.clone()});
      given.push_back({tensor, host});
      value = host;
    } else if (value.isDevice()) {
      value = Device(kCPU);
    } else {
      move_lists(value, on_host);
    }
  }
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  for (auto& [tensor, host] : outs) on_host(resize(tensor, host.sizes(), {})).copy_(host);
  for (size_t index = first; index < stack->size(); index++) {
    auto& value = (*stack)[index];
    if (value.isBool() && !given.empty()) wait_for_device();  // as of torch.equal
    if (value.isTensor()) value = as_result(value.toTensor(), given);
    move_lists(value, on_device);
  }
}

}  // namespace

extern "C" long stand_in_waits() { return waits; }
extern "C" void stand_in_fail() { has_failed = true; }

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", make_empty);
  library.impl("empty_strided", make_strided);
  library.impl("resize_", resize);
  library.impl("copy_", copy_into);
  library.impl("_local_scalar_dense", read_scalar);
  library.impl("set_.source_Storage_storage_offset", set_part);
  library.impl("set_.source_Storage", set_whole);
  library.impl("set_.source_Tensor", set_like);
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("view", native::view);
  library.impl("unfold", native::unfold);
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("view_as_real", native::view_as_real);
  library.impl("view_as_complex", native::view_as_complex);
}

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
