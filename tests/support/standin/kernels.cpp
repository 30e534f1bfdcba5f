// Runs any operator on device tensors. Each tensor gets a twin, which is a CPU tensor on the same memory. The CPU's
// kernel runs on the twins, and its results are turned back into device tensors.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "device.h"

namespace standin {
using at::Tensor;

std::optional<at::Generator> generators[kDevices];
std::atomic<long> kernels_launched = 0;
void (*on_wait)(const char* reason) = nullptr;

// With CUDA, the host needs the results of these before it can go on.
const std::set<std::string> kWaitingOperators = {
    "aten::_local_scalar_dense", "aten::equal", "aten::masked_select", "aten::nonzero", "aten::_unique2"};

// The storage's memory under another device's name. The pointer keeps that storage alive.
DataPtr borrowed(const Storage& storage, Device device) {
  auto release = [](void* owner) { delete static_cast<Storage*>(owner); };
  return {storage.mutable_data(), new Storage(storage), release, device};
}

void copy_layout(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

Tensor tensor_on(Storage storage, DispatchKey key, const Tensor& like) {
  Tensor tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  copy_layout(tensor, like);
  return tensor;
}

// One call of one operator.
class Call {
 public:
  Call(const OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op),
        stack_(stack),
        name_(op.schema().name()),
        is_copy_(name_ == "aten::copy_"),
        takes_indices_(name_.find("index") != std::string::npos && name_ != "aten::index_select") {}

  void run() {
    const auto& parameters = op_.schema().arguments();
    IValue* arguments = stack_.data() + stack_.size() - parameters.size();
    bool copies_to_host = is_copy_ && !arguments[0].toTensor().is_cuda();
    bool is_blocking_copy = is_copy_ && !arguments[2].toBool();
    // Only a copy into pinned memory can go on in the background.
    bool waits_for_copy = copies_to_host && (is_blocking_copy || !arguments[0].toTensor().is_pinned());
    for (size_t index = 0; index < parameters.size(); index++) {
      const AliasInfo* alias = parameters[index].alias_info();
      arguments[index] = on_host(arguments[index], alias && alias->isWrite(), /*is_in_list=*/false);
    }
    for (size_t index = 0; index < parameters.size(); index++) {
      const auto& generator = generators[device().index()];
      if (parameters[index].name() == "generator" && arguments[index].isNone() && generator) {
        arguments[index] = *generator;
      }
    }
    report_wait(waits_for_copy, is_blocking_copy);

    op_.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack_);

    follow_twins();
    if (copies_to_host) return;
    for (size_t index = stack_.size() - op_.schema().returns().size(); index < stack_.size(); index++) {
      stack_[index] = on_device(stack_[index]);
    }
  }

 private:
  Device device() const { return device_.value_or(Device(kCUDA, current_device)); }

  void report_wait(bool waits_for_copy, bool is_blocking_copy) const {
    if (!on_wait) return;
    if (waits_for_copy) {
      on_wait("a copy to the host");
    } else if (is_blocking_copy && has_host_argument_) {
      on_wait("a blocking copy to the device");
    } else if (kWaitingOperators.contains(name_) || (takes_indices_ && has_mask_)) {
      on_wait(name_.c_str());
    }
  }

  IValue on_host(const IValue& value, bool is_written, bool is_in_list) {
    if (value.isTensor() && value.toTensor().defined()) {
      return twin_of(value.toTensor(), is_written, is_in_list);
    }
    if (value.isList()) {
      impl::GenericList list(value.toList().elementType());
      for (IValue item : value.toList()) list.push_back(on_host(item, is_written, /*is_in_list=*/true));
      return list;
    }
    if (value.isStorage() && value.toStorage().device_type() == kCUDA) {
      return host_storage(value.toStorage());
    }
    if (value.isDevice() && value.toDevice().is_cuda()) {
      device_ = value.toDevice().has_index() ? value.toDevice() : Device(kCUDA, current_device);
      return Device(kCPU);
    }
    return value;
  }

  Tensor twin_of(const Tensor& tensor, bool is_written, bool is_in_list) {
    has_mask_ |= is_in_list && tensor.scalar_type() == kBool;
    if (!tensor.is_cuda()) {
      has_host_argument_ = true;
      bool is_scalar = tensor.dim() == 0 && !is_written && !is_in_list;
      bool is_index_or_empty = is_in_list && (takes_indices_ || tensor.sizes() == IntArrayRef{0});
      require_same_device(is_scalar || is_index_or_empty, tensor);
      return tensor;
    }
    require_same_device(!device_ || *device_ == tensor.device(), tensor);
    if (!device_) device_ = tensor.device();
    twins_.emplace_back(tensor, tensor_on(host_storage(tensor.storage()), DispatchKey::CPU, tensor));
    return twins_.back().second;
  }

  void require_same_device(bool is_fine, const Tensor& tensor) const {
    TORCH_CHECK(is_fine || is_copy_, "Expected all tensors to be on the same device, but found at least two devices, ",
                device(), " and ", tensor.device(), "! (", name_, ")");
  }

  Storage host_storage(const Storage& storage) {
    for (const auto& [on_device, on_host] : storages_) {
      if (on_device.is_alias_of(storage)) return on_host;
    }
    DataPtr memory(storage.mutable_data(), kCPU);
    Storage twin(Storage::use_byte_size_t(), storage.nbytes(), std::move(memory), GetDefaultCPUAllocator(), true);
    storages_.emplace_back(storage, twin);
    return twin;
  }

  Storage device_storage(const Storage& twin) {
    for (const auto& [on_device, on_host] : storages_) {
      if (on_host.is_alias_of(twin)) return on_device;
    }
    Storage storage(Storage::use_byte_size_t(), twin.nbytes(), borrowed(twin, device()), &device_memory, true);
    storages_.emplace_back(storage, twin);
    return storage;
  }

  // The kernel may have resized a twin, or have given it another storage.
  void follow_twins() {
    for (const auto& [storage, twin] : storages_) {
      if (storage.data() != twin.data()) {
        storage.set_data_ptr_noswap(borrowed(twin, storage.device()));
        storage.set_nbytes(twin.nbytes());
      }
    }
    for (const auto& [tensor, twin] : twins_) {
      Storage storage = device_storage(twin.storage());
      if (!storage.is_alias_of(tensor.storage())) tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      bool has_same_shape = tensor.sizes() == twin.sizes() && tensor.strides() == twin.strides();
      if (!has_same_shape || tensor.storage_offset() != twin.storage_offset()) copy_layout(tensor, twin);
    }
  }

  IValue on_device(const IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) {
      const Tensor& result = value.toTensor();
      for (const auto& [tensor, twin] : twins_) {
        if (twin.is_same(result)) return tensor;
      }
      return tensor_on(device_storage(result.storage()), DispatchKey::CUDA, result);
    }
    if (value.isList()) {
      impl::GenericList list(value.toList().elementType());
      for (IValue item : value.toList()) list.push_back(on_device(item));
      return list;
    }
    return value;
  }

  const OperatorHandle& op_;
  torch::jit::Stack& stack_;
  const std::string& name_;
  const bool is_copy_;
  const bool takes_indices_;
  bool has_host_argument_ = false;
  bool has_mask_ = false;
  std::optional<Device> device_;
  std::vector<std::pair<Tensor, Tensor>> twins_;  // In each pair here and below, the device's comes first.
  std::vector<std::pair<Storage, Storage>> storages_;
};

void run_on_the_cpu(const OperatorHandle& op, torch::jit::Stack* stack) {
  note_use();
  kernels_launched++;
  Call(op, *stack).run();
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_the_cpu>());
}

// These have a kernel for all devices, which would come before the fallback and ask for real CUDA.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  for (auto name : {"copy_", "convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_the_cpu>());
  }
}

TORCH_LIBRARY(standin, library) {
  library.def("set_generator(int index, Generator? generator) -> ()",
              [](int64_t index, std::optional<at::Generator> generator) { generators[index] = generator; });
  library.def("on_host(Tensor tensor) -> Tensor", [](const Tensor& tensor) {
    Storage twin(Storage::use_byte_size_t(), tensor.storage().nbytes(), borrowed(tensor.storage(), kCPU));
    return tensor_on(twin, DispatchKey::CPU, tensor);
  });
}
}  // namespace standin

extern "C" {
void standin_on_wait(void (*report)(const char*)) { standin::on_wait = report; }
long standin_kernels_launched() { return standin::kernels_launched; }
}
