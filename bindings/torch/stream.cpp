#include "stream.h"

#include <dlfcn.h>

#include <cstdint>

#include "octad/error.h"

namespace octad::binding {
namespace {

using GetStream = int32_t (*)(int32_t device_index, void** stream);

// Looked up rather than linked, so that the module also loads beside a torch built without CUDA.
GetStream find_get_stream() {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  void* symbol = library == nullptr ? nullptr : dlsym(library, "aoti_torch_get_current_cuda_stream");
  if (symbol == nullptr) throw DeviceError("octad needs a CUDA build of torch to work on a GPU");
  return reinterpret_cast<GetStream>(symbol);
}

}  // namespace

void* current_stream(Device device) {
  if (device.kind == DeviceKind::kCpu) return nullptr;
  static const GetStream get_stream = find_get_stream();
  void* stream = nullptr;
  if (get_stream(device.index, &stream) != 0) throw DeviceError("torch has no current stream on " + name(device));
  return stream;
}

}  // namespace octad::binding
