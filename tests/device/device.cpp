// A torch device with real storages, which only their own process can reach. They are on the heap.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

namespace {
using at::Tensor;
using std::optional;
using Sizes = at::IntArrayRef;

const c10::Device only_device{c10::kPrivateUse1, 0};
const c10::DispatchKeySet our_keys{c10::DispatchKey::PrivateUse1};

struct Heap : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* block = calloc(bytes + 1, 1);
    return {block, block, free, only_device};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
} heap;

struct OneDevice : c10::impl::NoOpDeviceGuardImpl<c10::kPrivateUse1> {
  c10::Device getDevice() const override { return only_device; }
  c10::Device exchangeDevice(c10::Device) const override { return only_device; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, only_device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
};

struct AlwaysReady : at::PrivateUse1HooksInterface {
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

// These change only a tensor's shape or storage, so the CPU's kernels do for any device.
void as_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void by_way_of_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) { at::native::cpu_fallback(op, stack); }

Tensor copy_between(const Tensor& source, const Tensor& target, bool = false) {
  auto alias = [](const Tensor& tensor) {
    return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), at::dtype(tensor.dtype()));
  };
  alias(target).copy_(alias(source));
  return target;
}
}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, OneDevice);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::SetAllocator(c10::kPrivateUse1, &heap);
  at::RegisterPrivateUse1HooksInterface(new AlwaysReady);
  for (auto name : {"as_strided", "view", "_reshape_alias", "resize_", "set_.source_Storage", "set_.source_Storage_storage_offset"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&as_on_cpu>());
  library.impl("empty.memory_format", [](Sizes sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device>, optional<bool>, optional<at::MemoryFormat> format) {
    return Tensor(at::detail::empty_generic(sizes, &heap, our_keys, c10::dtype_or_default(dtype), format));
  });
  library.impl("empty_strided", [](Sizes sizes, Sizes strides, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device>, optional<bool>) {
    return Tensor(at::detail::empty_strided_generic(sizes, strides, &heap, our_keys, c10::dtype_or_default(dtype)));
  });
  library.impl("_copy_from", copy_between);
  library.impl("_copy_from_and_resize", [](const Tensor& source, const Tensor& target) {
    return copy_between(source, target.resize_(source.sizes()));
  });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&by_way_of_cpu>());
}
