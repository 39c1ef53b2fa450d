// An H100 that runs nothing, in place of the CUDA driver and runtime. All its memory reads as zero.
// null_device.py adds every other function of their headers, as one that succeeds.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>

namespace {

// A function's handle is its name. A node's is the address of its function's.
using Graph = std::deque<CUfunction>;

// Never destroyed, because PyTorch frees memory while the process exits.
auto& allocations = *new std::map<CUdeviceptr, size_t>;
auto& captures = *new std::map<CUstream, Graph*>;
auto& journal = *new std::string;
std::recursive_mutex state;

template <class Handle>
Handle new_handle() {
  static std::atomic<uintptr_t> last = 0x1000;
  return reinterpret_cast<Handle>(last += 16);
}

Graph* capture_of(CUstream stream) {
  std::lock_guard locked(state);
  return captures.contains(stream) ? captures[stream] : nullptr;
}

CUresult launch(CUfunction function, CUstream stream) {
  std::lock_guard locked(state);
  if (Graph* graph = capture_of(stream)) {
    graph->push_back(function);
  } else {
    journal.append(reinterpret_cast<const char*>(function)).append("\n");
  }
  return CUDA_SUCCESS;
}

int attribute(int which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return 9;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return 0;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return 227 * 1024;
    default:
      return 1024;
  }
}

}  // namespace

extern "C" {

// Of the kernels that the driver has been asked to run since the last call, a line each.
const char* null_device_take_journal() {
  static std::string taken;
  std::lock_guard locked(state);
  taken = std::move(journal), journal.clear();
  return taken.c_str();
}

// The runtime

const char* cudaGetErrorString(cudaError_t) { return "the null device lacks something"; }
cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return *value = attribute(which), cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {.name = "null H100", .totalGlobalMem = size_t{80} << 30};
  card->major = 9, card->multiProcessorCount = 132, card->warpSize = 32, card->l2CacheSize = 50 << 20;
  card->maxThreadsPerBlock = 1024, card->maxThreadsPerMultiProcessor = 2048;
  card->regsPerBlock = card->regsPerMultiprocessor = 65536;
  card->sharedMemPerBlock = 48 << 10, card->sharedMemPerBlockOptin = 227 << 10;
  for (int axis : {0, 1, 2}) card->maxGridSize[axis] = 65535, card->maxThreadsDim[axis] = 1024;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return *free = *total = size_t{80} << 30, cudaSuccess;
}

cudaError_t cudaMalloc(void** start, size_t bytes) {
  std::lock_guard locked(state);
  *start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  allocations[CUdeviceptr(*start)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) { return cudaMalloc(start, bytes); }

cudaError_t cudaFree(void* start) {
  std::lock_guard locked(state);
  if (auto allocation = allocations.extract(CUdeviceptr(start))) munmap(start, allocation.mapped());
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void*, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  if (kind == cudaMemcpyDeviceToHost) std::memset(to, 0, bytes);
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void*) {
  return *kernel = {.maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90}, cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                   unsigned) {
  return *blocks = 1, cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatus(capture_of(stream) != nullptr), cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  if (id) *id = uintptr_t(capture_of(stream));
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  return *milliseconds = 50, cudaSuccess;  // so long that Inductor's tuning stops at once
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  if (found) *found = cudaDriverEntryPointSuccess;
  return cudaError_t(cuGetProcAddress(name, function, 0, 0, nullptr));
}

// The driver

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* found) {
  static void* self = dlopen("libcuda.so.1", RTLD_LAZY);
  *function = nullptr;
  for (const char* version : {"", "_v2", "_v3"}) {
    if (void* newer = dlsym(self, (std::string(name) + version).c_str())) *function = newer;
  }
  if (found) *found = CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}

CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int) { return *device = 0, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = CUcontext(1), CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* active) { return *active = 1, CUDA_SUCCESS; }
CUresult cuStreamCreate(CUstream* stream, unsigned) { return *stream = new_handle<CUstream>(), CUDA_SUCCESS; }
CUresult cuEventCreate(CUevent* event, unsigned) { return *event = new_handle<CUevent>(), CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return *value = attribute(which), CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  return *static_cast<CUdeviceptr*>(value) = address, CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* bytes, CUdeviceptr address) {
  std::lock_guard locked(state);
  auto found = allocations.upper_bound(address);
  if (found-- == allocations.begin() || address >= found->first + found->second) return CUDA_ERROR_NOT_FOUND;
  return *start = found->first, *bytes = found->second, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  return *function = CUfunction(strdup(name)), CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  return *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**, void**) {
  return launch(function, config->hStream);
}

CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream stream, void**, void**) {
  return launch(function, stream);
}

// A tensor map's first word is its address.
CUresult cuTensorMapReplaceAddress(CUtensorMap* map, void* start) {
  return map->opaque[0] = uintptr_t(start), uintptr_t(start) % 16 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t, void* start,
                                const cuuint64_t*, const cuuint64_t*, const cuuint32_t*, const cuuint32_t*,
                                CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  return cuTensorMapReplaceAddress(map, start);
}

// Graphs

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  std::lock_guard locked(state);
  return captures[stream] = new Graph, CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  std::lock_guard locked(state);
  return *graph = CUgraph(captures.extract(stream).mapped()), CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t*, CUgraph*,
                                const CUgraphNode** last_nodes, const CUgraphEdgeData** edges,
                                size_t* count) {
  static const CUgraphEdgeData edge{};
  static thread_local CUgraphNode last;
  last = CUgraphNode(&capture_of(stream)->back());
  *status = CU_STREAM_CAPTURE_STATUS_ACTIVE, *last_nodes = &last, *edges = &edge, *count = 1;
  return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode*, size_t* count) {
  return *count = reinterpret_cast<Graph*>(graph)->size(), CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return *executable = CUgraphExec(graph), CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  for (CUfunction function : *reinterpret_cast<Graph*>(executable)) launch(function, stream);
  return CUDA_SUCCESS;
}

}  // extern "C"
