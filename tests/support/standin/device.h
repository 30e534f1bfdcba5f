// Two devices of the type "cuda", whose memory is the host's, and pinned memory.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include <atomic>
#include <mutex>
#include <set>

namespace standin {
using namespace c10;

constexpr DeviceIndex kDevices = 2;
thread_local DeviceIndex current_device = 0;

// Like CUDA, the stand-in cannot be used in the child of a process that has used it.
std::atomic<bool> has_been_used = false;
bool is_bad_fork = false;
int fork_hook = pthread_atfork(nullptr, nullptr, [] { is_bad_fork = has_been_used; });

void note_use() {
  TORCH_CHECK(!is_bad_fork, "Cannot re-initialize CUDA in forked subprocess.");
  has_been_used = true;
}

// All work is done when its call returns, so there is one stream, and each event has passed.
struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kCUDA, current_device}; }
  void setDevice(Device device) const override {
    if (device.has_index()) current_device = device.index();
  }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}

  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

struct DeviceMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    DataPtr memory = GetDefaultCPUAllocator()->allocate(bytes);
    memory.unsafe_set_device({kCUDA, current_device});
    return memory;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} device_memory;

// These two are never destroyed, because tensors may be freed after the library's own objects at exit.
auto& pinned_blocks = *new std::set<const void*>;
auto& pinned_lock = *new std::mutex;

struct PinnedMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    note_use();
    void* block = malloc(bytes + 1);
    std::lock_guard guard(pinned_lock);
    pinned_blocks.insert(block);
    return {block, block, release, kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  static void release(void* block) {
    if (is_bad_fork) {  // CUDA prints a warning here, or aborts.
      fputs("stand-in: pinned memory was freed in a forked child\n", stderr);
      return;
    }
    std::lock_guard guard(pinned_lock);
    pinned_blocks.erase(block);
    free(block);
  }
} pinned_memory;

bool is_pinned(const void* block) {
  if (is_bad_fork) return false;
  std::lock_guard guard(pinned_lock);
  return pinned_blocks.contains(block);
}

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
REGISTER_ALLOCATOR(kCUDA, &device_memory)
}  // namespace standin

// torch asks these hooks whether it has CUDA. Its macro needs this very namespace and name.
namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return standin::kDevices; }
  DeviceIndex getCurrentDevice() const override { return standin::current_device; }
  Allocator* getCUDADeviceAllocator() const override { return &standin::device_memory; }
  Allocator* getPinnedMemoryAllocator() const override { return &standin::pinned_memory; }
  bool isPinnedPtr(const void* block) const override { return standin::is_pinned(block); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// Python calls these through ctypes.
extern "C" {
int standin_current_device() { return standin::current_device; }
void standin_set_device(int index) { standin::current_device = index; }
int standin_has_been_used() { return standin::has_been_used; }
int standin_is_bad_fork() { return standin::is_bad_fork; }
}
