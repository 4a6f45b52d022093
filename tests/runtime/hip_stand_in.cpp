// Stands in for libamdhip64, with two devices of 1 MiB each. It holds callers to HIP's documented rules.
//
// Device pointers can't be used on the host, launches are queued until something waits for them, and every kernel is
// y[i] = x[i] * scale. Where ROCm's headers are found, the compiler checks these definitions against them.
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <vector>

#if __has_include(<hip/hip_runtime_api.h>)
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#else
enum hipError_t {
  hipSuccess, hipErrorInvalidValue, hipErrorOutOfMemory, hipErrorInvalidDevice = 101, hipErrorInvalidImage = 200,
  hipErrorNotReady = 600
};
enum hipDeviceAttribute_t {
  hipDeviceAttributeMaxBlockDimX = 26, hipDeviceAttributeMaxBlockDimY, hipDeviceAttributeMaxBlockDimZ,
  hipDeviceAttributeMaxGridDimX, hipDeviceAttributeMaxGridDimY, hipDeviceAttributeMaxGridDimZ,
  hipDeviceAttributeMaxThreadsPerBlock = 56, hipDeviceAttributeMultiprocessorCount = 63,
  hipDeviceAttributeMaxSharedMemoryPerBlock = 74, hipDeviceAttributeWarpSize = 87
};
struct hipDeviceProp_tR0600 {
  char name[256], identifiers[32];
  size_t totalGlobalMem;
  char limits[864], gcnArchName[256], rest[56];
};
typedef void *hipStream_t, *hipModule_t, *hipFunction_t, *hipEvent_t;
#endif

#if HIP_VERSION_MAJOR >= 7
typedef const void* HostSource;
#else
typedef void* HostSource;
#endif

namespace {
constexpr size_t CAPACITY = 1 << 20;
struct Block { int device; std::vector<char> bytes; };
std::map<uintptr_t, Block> blocks;
std::vector<std::function<void()>> queued;
uintptr_t next_address = uintptr_t(1) << 60;
int current, version = 60342134, modules, events;
float clock_ms;

char* resolve(void* pointer, size_t size) {
  for (auto& [start, block] : blocks) {
    uintptr_t offset = (uintptr_t)pointer - start;
    if (block.device == current && offset < block.bytes.size() && offset + size <= block.bytes.size())
      return block.bytes.data() + offset;
  }
  return nullptr;
}

hipError_t drain() {
  for (auto& work : queued) work();
  queued.clear();
  return hipSuccess;
}

hipError_t copy_now(void* destination, const void* source, size_t size) {
  if (!destination || !source) return hipErrorInvalidValue;
  (void)drain();
  memcpy(destination, source, size);
  return hipSuccess;
}
}  // namespace

extern "C" {
void set_version(int value) { version = value; }
int queued_work() { return queued.size(); }
int live_objects() { return blocks.size() + modules + events; }

const char* hipGetErrorName(hipError_t error) { return error == hipErrorInvalidImage ? "hipErrorInvalidImage" : "other"; }
hipError_t hipGetLastError() { return hipSuccess; }
hipError_t hipRuntimeGetVersion(int* result) { return *result = version, hipSuccess; }
hipError_t hipGetDeviceCount(int* count) { return *count = 2, hipSuccess; }
hipError_t hipGetDevice(int* device) { return *device = current, hipSuccess; }
hipError_t hipSetDevice(int device) { return device < 2 ? (current = device, hipSuccess) : hipErrorInvalidDevice; }
hipError_t hipDeviceSynchronize() { return drain(); }

hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600* properties, int device) {
  static_assert(sizeof *properties == 1472);
  memset(properties, 0, sizeof *properties);
  strcpy(properties->name, "Stand-in");
  strcpy(properties->gcnArchName, device ? "gfx1100" : "gfx90a:sramecc+:xnack-");
  properties->totalGlobalMem = CAPACITY;
  return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* result, hipDeviceAttribute_t attribute, int device) {
  const std::map<int, int> values = {
      {hipDeviceAttributeMaxBlockDimX, 1024},       {hipDeviceAttributeMaxBlockDimY, 512},
      {hipDeviceAttributeMaxBlockDimZ, 256},        {hipDeviceAttributeMaxGridDimX, INT32_MAX},
      {hipDeviceAttributeMaxGridDimY, 65536},       {hipDeviceAttributeMaxGridDimZ, 65535},
      {hipDeviceAttributeMaxThreadsPerBlock, 1000}, {hipDeviceAttributeMaxSharedMemoryPerBlock, 64 << 10},
      {hipDeviceAttributeMultiprocessorCount, 110}, {hipDeviceAttributeWarpSize, device ? 32 : 64}};
  return values.count(attribute) ? (*result = values.at(attribute), hipSuccess) : hipErrorInvalidValue;
}

hipError_t hipMalloc(void** pointer, size_t size) {
  size_t used = size;
  for (auto& [start, block] : blocks) used += block.device == current ? block.bytes.size() : 0;
  if (used > CAPACITY) return hipErrorOutOfMemory;
  blocks[next_address += 2 * CAPACITY] = {current, std::vector<char>(size)};
  return *pointer = (void*)next_address, hipSuccess;
}
hipError_t hipFree(void* pointer) { return drain(), blocks.erase((uintptr_t)pointer) ? hipSuccess : hipErrorInvalidValue; }

hipError_t hipMemcpyHtoD(void* to, HostSource from, size_t size) { return copy_now(resolve(to, size), from, size); }
hipError_t hipMemcpyDtoH(void* to, void* from, size_t size) { return copy_now(to, resolve(from, size), size); }
hipError_t hipMemcpyDtoDAsync(void* to, void* from, size_t size, hipStream_t) {
  return copy_now(resolve(to, size), resolve(from, size), size);
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  if (memcmp(image, "\177ELF", 4)) return hipErrorInvalidImage;
  return ++modules, *module = (hipModule_t)image, hipSuccess;
}
hipError_t hipModuleUnload(hipModule_t) { return --modules, hipSuccess; }
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  return strncmp(name, "tw_", 3) ? hipErrorInvalidValue : (*function = (hipFunction_t)module, hipSuccess);
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                                 unsigned bz, unsigned shared, hipStream_t, void** parameters, void** extra) {
  size_t count = size_t(gx) * bx;
  float *x = (float*)resolve(*(void**)parameters[0], 4 * count), *y = (float*)resolve(*(void**)parameters[1], 4 * count);
  float scale = *(float*)parameters[2];
  if (!function || !x || !y || gy * gz * by * bz != 1 || shared || extra) return hipErrorInvalidValue;
  queued.push_back([=] {
    for (size_t i = 0; i < count; ++i) y[i] = x[i] * scale;
    clock_ms += 2;
  });
  return hipSuccess;
}

hipError_t hipEventCreate(hipEvent_t* event) { return ++events, *event = (hipEvent_t) new float(-1), hipSuccess; }
hipError_t hipEventDestroy(hipEvent_t event) { return --events, delete (float*)event, hipSuccess; }
hipError_t hipEventSynchronize(hipEvent_t) { return drain(); }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t) {
  return queued.push_back([=] { *(float*)event = clock_ms; }), hipSuccess;
}
hipError_t hipEventElapsedTime(float* ms, hipEvent_t start, hipEvent_t end) {
  return *(float*)end < 0 ? hipErrorNotReady : (*ms = *(float*)end - *(float*)start, hipSuccess);
}
}
