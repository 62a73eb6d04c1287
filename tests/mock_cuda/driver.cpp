// One NVIDIA GPU with no processor: its memory is the host's, and a kernel is logged in place of being run.
// Preloaded, it stands before the CUDA runtime, the driver and CUPTI. What is not defined here does nothing and succeeds.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cupti_callbacks.h>
#include <cupti_driver_cbid.h>
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace {

constexpr size_t MEMORY = size_t{80} << 30;
const std::map<int, int> &attributes() {  // An H100's. The runtime and the driver number them alike.
    static const auto *table = new std::map<int, int>{
        {cudaDevAttrMaxThreadsPerBlock, 1024}, {cudaDevAttrMaxBlockDimX, 1024}, {cudaDevAttrMaxBlockDimY, 1024},
        {cudaDevAttrMaxBlockDimZ, 64}, {cudaDevAttrMaxGridDimX, INT32_MAX}, {cudaDevAttrMaxGridDimY, 65535},
        {cudaDevAttrMaxGridDimZ, 65535}, {cudaDevAttrWarpSize, 32}, {cudaDevAttrMultiProcessorCount, 132},
        {cudaDevAttrMaxThreadsPerMultiProcessor, 2048}, {cudaDevAttrMaxBlocksPerMultiprocessor, 32},
        {cudaDevAttrMaxSharedMemoryPerBlock, 48 << 10}, {cudaDevAttrMaxSharedMemoryPerBlockOptin, 227 << 10},
        {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 228 << 10}, {cudaDevAttrMaxRegistersPerBlock, 65536},
        {cudaDevAttrMaxRegistersPerMultiprocessor, 65536}, {cudaDevAttrL2CacheSize, 50 << 20},
        {cudaDevAttrClockRate, 1980000}, {cudaDevAttrMemoryClockRate, 2619000}, {cudaDevAttrGlobalMemoryBusWidth, 5120},
        {cudaDevAttrComputeCapabilityMajor, 9}, {cudaDevAttrUnifiedAddressing, 1}, {cudaDevAttrCooperativeLaunch, 1},
    };
    return *table;
}

int attribute(int which) { return attributes().count(which) ? attributes().at(which) : 0; }

struct Module {
    std::vector<const char *> kernels;
    bool loaded = false;
};
struct Kernel {
    const char *name;
    Module *module;
};
struct Block {
    size_t size;
    cudaMemoryType type;
    size_t period;  // It counts only toward the `mock_take` that follows its allocation.
};
struct Device {
    std::mutex lock;
    std::map<const void *, Kernel> kernels;  // By the address of the host's stub.
    std::map<const char *, Block> blocks;
    std::set<std::pair<int, int>> callbacks;  // Those that CUPTI's subscriber has enabled, by domain and id.
    std::string log;
    size_t period = 0, live = 0, peak = 0, allocated = 0;
};

// Libraries register their kernels before our constructors run, and free memory after our destructors would.
Device &device() {
    static auto *only = new Device;
    return *only;
}

using Held = std::lock_guard<std::mutex>;

std::atomic<bool> has_context, capturing;
std::atomic<unsigned long long> captures;
std::atomic<CUpti_CallbackFunc> subscriber;
thread_local cudaError_t last_error;
thread_local struct { dim3 grid, block; size_t shared; void *stream; } configuration;

template <typename Handle>
cudaError_t create(Handle *handle) {
    static std::atomic<uintptr_t> next{4096};
    *handle = reinterpret_cast<Handle>(next += 16);
    return cudaSuccess;
}

template <typename Result = cudaError_t, typename T, typename Value>
Result answer(T *place, Value value) {
    if (place) *place = static_cast<T>(value);
    return Result{};
}

void note(const char *kind, const std::string &name) {
    Held held(device().lock);
    device().log += std::string(kind) + ' ' + name + '\n';
}

cudaError_t wait_for_device(bool is_captured = true) {
    note("sync", "-");
    return capturing && is_captured ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

bool is_enabled(int domain, int id) {
    Held held(device().lock);
    return subscriber && device().callbacks.count({domain, id});
}

void call_back(CUpti_CallbackDomain domain, int id, const void *data) {
    if (auto callback = subscriber.load(); callback && is_enabled(domain, id)) callback(nullptr, domain, id, data);
}

// A cubin that names the module's kernels and has no code. The real one is compressed.
std::string outline(const Module &module) {
    std::string names(1, '\0');
    std::vector<Elf64_Sym> symbols(1);
    std::vector<Elf64_Shdr> sections(3);
    for (const char *kernel : module.kernels) {
        const Elf64_Word at = names.size();
        symbols.push_back({at + 6, STT_FUNC, 0x10, Elf64_Section(sections.size())});
        sections.push_back({at, SHT_PROGBITS});
        names += std::string(".text.") + kernel + '\0';
    }
    const auto bytes = [](const auto &all) { return std::string((const char *)all.data(), all.size() * sizeof all[0]); };
    const std::string table = bytes(symbols);
    sections[1] = {0, SHT_STRTAB, 0, 0, sizeof(Elf64_Ehdr), names.size()};
    sections[2] = {0, SHT_SYMTAB, 0, 0, sizeof(Elf64_Ehdr) + names.size(), table.size(), 1};
    Elf64_Ehdr header = {{ELFMAG0, 'E', 'L', 'F', ELFCLASS64, ELFDATA2LSB}, ET_EXEC, EM_CUDA};
    header.e_shoff = sections[2].sh_offset + table.size();
    header.e_shentsize = sizeof(Elf64_Shdr), header.e_shnum = sections.size(), header.e_shstrndx = 1;
    return bytes(std::vector{header}) + names + table + bytes(sections);
}

// As under lazy loading, a module is loaded once, at the first use of any of its kernels.
const char *load(const void *stub) {
    std::unique_lock held(device().lock);
    const Kernel kernel = device().kernels.at(stub);
    const bool is_new = !kernel.module->loaded;
    kernel.module->loaded = has_context = true;
    held.unlock();
    if (is_new && is_enabled(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_MODULE_LOADED)) {
        const std::string cubin = outline(*kernel.module);
        CUpti_ModuleResourceData module = {0, cubin.size(), cubin.data()};
        CUpti_ResourceData resource = {};
        resource.resourceDescriptor = &module;
        call_back(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_MODULE_LOADED, &resource);
    }
    return kernel.name;
}

cudaError_t launch(const char *kind, const char *name, dim3 grid, dim3 block) {
    const size_t threads = size_t{block.x} * block.y * block.z;
    if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || !threads || threads > 1024)
        return last_error = cudaErrorInvalidConfiguration;
    CUpti_CallbackData call = {CUPTI_API_ENTER, "cuLaunchKernel", nullptr, nullptr, name};
    call_back(CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, &call);
    note(kind, name);
    call.callbackSite = CUPTI_API_EXIT;
    call_back(CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, &call);
    return cudaSuccess;
}

// A new mapping reads as zeros, and costs nothing until it is written.
cudaError_t allocate(void **address, size_t size, cudaMemoryType type) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    if (size > MEMORY || (*address = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, flags, -1, 0)) == MAP_FAILED)
        return last_error = cudaErrorMemoryAllocation;
    Held held(device().lock);
    has_context = true;
    device().blocks[static_cast<char *>(*address)] = {size, type, device().period};
    if (type == cudaMemoryTypeDevice) {
        device().allocated += size;
        device().peak = std::max(device().peak, device().live += size);
    }
    return cudaSuccess;
}

cudaMemoryType type_of(const void *address) {
    Held held(device().lock);
    auto found = device().blocks.upper_bound(static_cast<const char *>(address));
    if (found == device().blocks.begin()) return cudaMemoryTypeUnregistered;
    --found;
    return address <= found->first + found->second.size ? found->second.type : cudaMemoryTypeUnregistered;
}

}  // namespace

extern "C" {

// --- For the tests ---

void mock_library_call(const char *name) { note("library", name); }

// The log since the last call. `memory` gets the peak and the total that were allocated in that time.
const char *mock_take(size_t memory[2]) {
    static std::string taken;
    Held held(device().lock);
    taken = std::move(device().log), device().log.clear();
    memory[0] = device().peak, memory[1] = device().allocated;
    device().period++, device().peak = device().live = device().allocated = 0;
    return taken.c_str();
}

int mock_is_subscribed() { return subscriber != nullptr; }
int mock_reports_launches() { return is_enabled(CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel); }

// The driver's device file exists.
int stat64(const char *path, struct stat64 *status) noexcept {
    return fstatat64(AT_FDCWD, strcmp(path, "/dev/nvidiactl") ? path : "/dev/null", status, 0);
}

// --- The device ---

cudaError_t cudaGetDeviceCount(int *count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int *index) { return answer(index, 0); }
cudaError_t cudaDriverGetVersion(int *version) { return answer(version, CUDA_VERSION); }
cudaError_t cudaRuntimeGetVersion(int *version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int) { return answer(value, attribute(which)); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

const char *cudaGetErrorString(cudaError_t error) {
    if (error == cudaErrorStreamCaptureUnsupported) return "operation not permitted when stream is capturing";
    return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid configuration argument";
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *all, int) {
    *all = {"Mock driver, no GPU"};
    all->totalGlobalMem = MEMORY;
    for (int axis = 0; axis < 3; axis++) {
        all->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
        all->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
    }
#define FIELD(name, from) all->name = attribute(cudaDevAttr##from)
    FIELD(major, ComputeCapabilityMajor), FIELD(warpSize, WarpSize), FIELD(l2CacheSize, L2CacheSize);
    FIELD(multiProcessorCount, MultiProcessorCount), FIELD(maxThreadsPerBlock, MaxThreadsPerBlock);
    FIELD(maxThreadsPerMultiProcessor, MaxThreadsPerMultiProcessor), FIELD(regsPerBlock, MaxRegistersPerBlock);
    FIELD(maxBlocksPerMultiProcessor, MaxBlocksPerMultiprocessor), FIELD(memoryBusWidth, GlobalMemoryBusWidth);
    FIELD(sharedMemPerBlock, MaxSharedMemoryPerBlock), FIELD(sharedMemPerBlockOptin, MaxSharedMemoryPerBlockOptin);
    FIELD(sharedMemPerMultiprocessor, MaxSharedMemoryPerMultiprocessor), FIELD(unifiedAddressing, UnifiedAddressing);
    FIELD(regsPerMultiprocessor, MaxRegistersPerMultiprocessor);
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult *result) {
    if (!(*function = dlsym(RTLD_DEFAULT, (std::string(name) + "_v2").c_str()))) *function = dlsym(RTLD_DEFAULT, name);
    return answer(result, *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound);
}

// --- Kernels that nvcc compiled ---

Module *__cudaRegisterFatBinary(void *) { return new Module; }
char __cudaInitModule(Module *) { return true; }
cudaError_t __cudaGetKernel(const void **kernel, const void *stub) { return answer(kernel, stub); }

void __cudaRegisterFunction(Module *module, const void *stub, char *, const char *name, ...) {
    Held held(device().lock);
    module->kernels.push_back(name);
    device().kernels[stub] = {name, module};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    configuration = {grid, block, shared, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    *grid = configuration.grid, *block = configuration.block, *shared = configuration.shared;
    return answer(stream, configuration.stream);
}

cudaError_t cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void **, size_t, cudaStream_t) {
    return launch("kernel", load(stub), grid, block);
}

decltype(cudaLaunchKernel) __cudaLaunchKernel __attribute__((alias("cudaLaunchKernel")));

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *stub, void **) {
    return launch("kernel", load(stub), config->gridDim, config->blockDim);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *all, const void *) {
    *all = {};
    all->maxThreadsPerBlock = 1024, all->numRegs = 32, all->ptxVersion = all->binaryVersion = 90;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int, size_t, unsigned) {
    return answer(blocks, 2);
}

// --- Memory ---

cudaError_t cudaMalloc(void **address, size_t size) { return allocate(address, size, cudaMemoryTypeDevice); }
cudaError_t cudaHostAlloc(void **address, size_t size, unsigned) { return allocate(address, size, cudaMemoryTypeHost); }
cudaError_t cudaFreeHost(void *address) { return cudaFree(address); }
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return answer(free, *total = MEMORY); }

cudaError_t cudaFree(void *address) {
    Held held(device().lock);
    if (auto block = device().blocks.extract(static_cast<char *>(address))) {
        const auto [size, type, period] = block.mapped();
        munmap(address, size + 1);
        if (type == cudaMemoryTypeDevice && period == device().period) device().live -= size;
    }
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *all, const void *address) {
    *all = {type_of(address), 0, const_cast<void *>(address), const_cast<void *>(address)};
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t) {
    memset(to, value, size);
    return cudaSuccess;
}

// A graph would copy from or to pageable memory again on each replay, when it is long gone.
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
    if (capturing && stream && size && !(type_of(to) && type_of(from))) return cudaErrorStreamCaptureUnsupported;
    memmove(to, from, size);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, cudaMemcpyKind) {
    memmove(to, from, size);
    return wait_for_device();
}

// --- Streams, events and graphs. During a capture, every stream but the default one takes part in it. ---

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = 0, answer(most, -5); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) { return create(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) { return create(stream); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return create(event); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for_device(stream); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for_device(); }
cudaError_t cudaDeviceSynchronize() { return wait_for_device(); }
cudaError_t cudaEventElapsedTime(float *time, cudaEvent_t, cudaEvent_t) { return note("timing", "-"), answer(time, 1); }
cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) { return ++captures, capturing = true, cudaSuccess; }
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *graph) { return capturing = false, create(graph); }
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t *, size_t *count) { return answer(count, 1); }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t, unsigned long long) { return create(ready); }
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) { return note("replay", "-"), cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    return answer(status, stream && capturing);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *dependencies) {
    answer(id, captures.load()), answer(graph, reinterpret_cast<cudaGraph_t>(&captures)), answer(dependencies, 0);
    return cudaStreamIsCapturing(stream, status);
}

// --- The driver's own interface, which Triton, Inductor and NVRTC's kernels use. A function's handle is its name. ---

CUresult cuDriverGetVersion(int *version) { return answer<CUresult>(version, CUDA_VERSION); }
CUresult cuDeviceGetCount(int *count) { return answer<CUresult>(count, 1); }
CUresult cuDeviceGet(CUdevice *handle, int index) { return answer<CUresult>(handle, index); }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) { return answer<CUresult>(value, attribute(which)); }
CUresult cuCtxGetDevice(CUdevice *handle) { return answer<CUresult>(handle, 0); }
CUresult cuCtxGetCurrent(CUcontext *context) { return answer<CUresult>(context, reinterpret_cast<CUcontext>(&has_context)); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) { return has_context = true, cuCtxGetCurrent(context); }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned *flags, int *active) { return *flags = 0, answer<CUresult>(active, has_context.load()); }
CUresult cuGetErrorString(CUresult error, const char **text) { return answer<CUresult>(text, cudaGetErrorString(cudaError_t(error))); }
CUresult cuGetExportTable(const void **, const CUuuid *) { return CUDA_ERROR_NOT_SUPPORTED; }  // Its callers trust a success.
CUresult cuModuleGetLoadingMode(CUmoduleLoadingMode *mode) { return answer<CUresult>(mode, CU_MODULE_LAZY_LOADING); }
CUresult cuModuleLoad(CUmodule *module, const char *) { return CUresult(create(module)); }
CUresult cuModuleLoadData(CUmodule *module, const void *) { return CUresult(create(module)); }
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction, int, size_t) { return answer<CUresult>(blocks, 2); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule, const char *name) {
    return answer<CUresult>(function, reinterpret_cast<CUfunction>(strdup(name)));
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction) {
    const int threads = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return answer<CUresult>(value, which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : threads);
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute, CUdeviceptr address) {
    *static_cast<CUdeviceptr *>(value) = address;
    return type_of(reinterpret_cast<void *>(address)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned, CUstream, void **, void **) {
    return CUresult(launch("jit", reinterpret_cast<char *>(function), {gx, gy, gz}, {bx, by, bz}));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **, void **) {
    return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ, 0, 0, 0, 0);
}

// --- CUPTI, which takes one subscriber ---

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback, void *) {
    CUpti_CallbackFunc none = nullptr;
    if (!subscriber.compare_exchange_strong(none, callback)) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    return CUptiResult(create(handle));
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) {
    Held held(device().lock);
    subscriber = nullptr, device().callbacks.clear();
    return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t on, CUpti_SubscriberHandle, CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    Held held(device().lock);
    if (on) device().callbacks.insert({domain, id});
    else device().callbacks.erase({domain, id});
    return CUPTI_SUCCESS;
}

}  // extern "C"
