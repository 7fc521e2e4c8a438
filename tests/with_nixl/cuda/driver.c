// A stand-in for libcuda, over shared host memory: enough for UCX's own cuda_copy and cuda_ipc modules.
//
// Each allocation is a memfd, which another process maps through /proc. One thread does the copies, in
// order and late. It shows which calls are made and what stays mapped, and nothing about speed.

#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define DEVICES 2
#define MAX_MAPPINGS 4096
#define MAX_CONTEXT_DEPTH 32
#define GRANULARITY_BYTES (2 << 20)
#define LATE_US 100

// What the tests read. driver.py has the same fields.
struct {
    long own_bytes;      // Mapped now, and allocated by this process.
    long peer_bytes;     // Mapped now, and allocated by another.
    long opened_handles; // Of other processes' memory, so far.
    long peer_copies;    // Into another process's memory, which only cuda_ipc does.
    long peer_copy_bytes;
    long batches;      // Calls that queue a list of copies. Those copies are counted too.
    long local_copies; // All others, which cuda_copy makes for transports that cannot reach the device.
    long stream_syncs;
    long misuses; // Calls without a context, and copies that leave their allocation.
} stand_in_counts;
long stand_in_capacity_bytes = 80L << 30;
bool stand_in_refuses_batches;

#define COUNT(field, amount) __atomic_add_fetch(&stand_in_counts.field, (amount), __ATOMIC_SEQ_CST)

// Devices and contexts. A device has only its primary context.

static bool is_active[DEVICES];
static __thread CUcontext context_stack[MAX_CONTEXT_DEPTH];
static __thread int context_top; // Entry 0 is the one that is set without a push.

static CUcontext context_of(int device) { return (CUcontext)&is_active[device]; }
static CUcontext current_context(void) { return context_stack[context_top]; }
static int current_device(void) { return (bool *)current_context() - is_active; }

#define REQUIRE_CONTEXT() \
    if (!current_context()) return COUNT(misuses, 1), CUDA_ERROR_INVALID_CONTEXT

void stand_in_set_device(int device) {
    is_active[device] = true;
    context_stack[context_top] = context_of(device);
}

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = DEVICES, CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { return *bytes = stand_in_capacity_bytes, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = current_context(), CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return context_stack[++context_top] = context, CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "refused by the stand-in driver";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    snprintf(name, length, "stand-in driver (no GPU)");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    memset(uuid, device + 1, sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9; break;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: *value = 0x40 + device; break;
    default: *value = 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0;
    *active = is_active[device];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    is_active[device] = true;
    *context = context_of(device);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    if (!context_top) return CUDA_ERROR_INVALID_CONTEXT;
    if (context) *context = current_context();
    context_top--;
    return CUDA_SUCCESS;
}

// UCX uses the next three to ask whether there is a context, so a lack of one is no misuse.

CUresult cuCtxGetDevice(CUdevice *device) {
    if (!current_context()) return CUDA_ERROR_INVALID_CONTEXT;
    *device = current_device();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned *flags) {
    *flags = 0;
    return current_context() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
    *id = (uintptr_t)(context ? context : current_context());
    return *id ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxSetFlags(unsigned flags) {
    REQUIRE_CONTEXT();
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *found) {
    *function = strcmp(name, "cuCtxSetFlags") ? NULL : cuCtxSetFlags;
    if (found) *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

// Physical memory, and the places where it is mapped.

typedef struct {
    int file, device, references;
    size_t bytes;
    bool is_peers;
    bool is_virtual; // From cuMemCreate. cuIpcGetMemHandle cannot export it.
    CUmemAllocationHandleType handle_types;
} Memory;

typedef struct {
    CUdeviceptr start; // 0: the entry is free.
    Memory memory;     // A copy, which stays valid outside the lock.
    Memory *handle;
    unsigned long long id;
} Mapping;

// The content of both kinds of exported handle.
typedef struct {
    pid_t pid;
    int file;
    size_t bytes;
} Export;

static Mapping mappings[MAX_MAPPINGS];
static int mappings_used;
static unsigned long long last_mapping_id;
static pthread_mutex_t mappings_lock = PTHREAD_MUTEX_INITIALIZER;

static Mapping mapping_at(CUdeviceptr address) {
    Mapping found = {0};
    pthread_mutex_lock(&mappings_lock);
    for (Mapping *m = mappings; m < mappings + mappings_used && !found.start; m++)
        if (m->start && address - m->start < m->memory.bytes) found = *m;
    pthread_mutex_unlock(&mappings_lock);
    return found;
}

static Memory *new_memory(Memory fields) {
    fields.references = 1;
    return memcpy(malloc(sizeof fields), &fields, sizeof fields);
}

static Memory *create_memory(size_t bytes, int device) {
    if (stand_in_counts.own_bytes + (long)bytes > stand_in_capacity_bytes) return NULL;
    int file = memfd_create("stand-in device memory", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, bytes)) abort();
    return new_memory((Memory){.file = file, .device = device, .bytes = bytes});
}

static void export_memory(const Memory *memory, void *handle) {
    memcpy(handle, &(Export){getpid(), memory->file, memory->bytes}, sizeof(Export));
}

static Memory *import_memory(const void *handle) {
    Export from;
    char path[64];
    memcpy(&from, handle, sizeof from);
    snprintf(path, sizeof path, "/proc/%d/fd/%d", from.pid, from.file);
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) return NULL;
    COUNT(opened_handles, 1);
    return new_memory((Memory){.file = file, .device = current_device(), .bytes = from.bytes, .is_peers = true});
}

static void retain(Memory *memory) { __atomic_add_fetch(&memory->references, 1, __ATOMIC_SEQ_CST); }

static void release(Memory *memory) {
    if (__atomic_sub_fetch(&memory->references, 1, __ATOMIC_SEQ_CST)) return;
    close(memory->file);
    free(memory);
}

static void count_mapped(const Memory *memory, int sign) {
    if (memory->is_peers) COUNT(peer_bytes, sign * (long)memory->bytes);
    else COUNT(own_bytes, sign * (long)memory->bytes);
}

static CUdeviceptr reserve(CUdeviceptr at, size_t bytes) {
    return (CUdeviceptr)mmap((void *)at, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
}

static void map(CUdeviceptr start, Memory *memory) {
    int flags = MAP_SHARED | MAP_FIXED;
    if (mmap((void *)start, memory->bytes, PROT_READ | PROT_WRITE, flags, memory->file, 0) == MAP_FAILED) abort();
    retain(memory);
    count_mapped(memory, +1);
    pthread_mutex_lock(&mappings_lock);
    int entry = 0;
    while (mappings[entry].start)
        if (++entry == MAX_MAPPINGS) abort();
    mappings[entry] = (Mapping){start, *memory, memory, ++last_mapping_id};
    if (entry == mappings_used) mappings_used++;
    pthread_mutex_unlock(&mappings_lock);
}

// The addresses stay reserved. Returns how many there are, or 0 if no mapping starts here.
static size_t unmap(CUdeviceptr start) {
    Memory *memory = NULL;
    pthread_mutex_lock(&mappings_lock);
    for (Mapping *m = mappings; m < mappings + mappings_used; m++)
        if (m->start && m->start == start) memory = m->handle, m->start = 0;
    pthread_mutex_unlock(&mappings_lock);
    if (!memory) return 0;
    size_t bytes = memory->bytes;
    reserve(start, bytes);
    count_mapped(memory, -1);
    release(memory);
    return bytes;
}

// Takes over the caller's reference.
static CUresult map_anywhere(CUdeviceptr *start, Memory *memory) {
    map(*start = reserve(0, memory->bytes), memory);
    release(memory);
    return CUDA_SUCCESS;
}

CUresult stand_in_free(CUdeviceptr start) {
    size_t bytes = unmap(start);
    return bytes && !munmap((void *)start, bytes) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// Plain allocations and their IPC handles.

CUresult cuMemAlloc(CUdeviceptr *start, size_t bytes) {
    REQUIRE_CONTEXT();
    Memory *memory = create_memory(bytes, current_device());
    return memory ? map_anywhere(start, memory) : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFree(CUdeviceptr start) {
    REQUIRE_CONTEXT();
    return stand_in_free(start);
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    REQUIRE_CONTEXT();
    Mapping mapping = mapping_at(address);
    if (!mapping.start || mapping.memory.is_virtual) return CUDA_ERROR_INVALID_VALUE;
    export_memory(&mapping.memory, handle);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *start, CUipcMemHandle handle, unsigned flags) {
    REQUIRE_CONTEXT();
    Memory *memory = import_memory(&handle);
    return memory ? map_anywhere(start, memory) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr start) { return cuMemFree(start); }

// Virtual memory management and its fabric handles.

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    return *bytes = GRANULARITY_BYTES, CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    bool is_on_device = properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
    if (bytes % GRANULARITY_BYTES || properties->type != CU_MEM_ALLOCATION_TYPE_PINNED || !is_on_device)
        return CUDA_ERROR_INVALID_VALUE;
    // A real driver would agree, and then no network adapter could register the memory.
    if (!properties->allocFlags.gpuDirectRDMACapable) return CUDA_ERROR_INVALID_VALUE;
    Memory *memory = create_memory(bytes, properties->location.id);
    if (!memory) return CUDA_ERROR_OUT_OF_MEMORY;
    memory->is_virtual = true;
    memory->handle_types = properties->requestedHandleTypes;
    *handle = (uintptr_t)memory;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return release((Memory *)handle), CUDA_SUCCESS; }
CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) { return unmap(start) == bytes ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) { return munmap((void *)start, bytes), CUDA_SUCCESS; }

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    return *start = reserve(0, bytes), CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    if (offset || bytes != ((Memory *)handle)->bytes) return CUDA_ERROR_INVALID_VALUE;
    map(start, (Memory *)handle);
    mprotect((void *)start, bytes, PROT_NONE); // Until cuMemSetAccess.
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t bytes, const CUmemAccessDesc *access, size_t count) {
    if (access->location.type != CU_MEM_LOCATION_TYPE_DEVICE || access->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        return CUDA_ERROR_INVALID_VALUE;
    return mprotect((void *)start, bytes, PROT_READ | PROT_WRITE) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    Mapping mapping = mapping_at((CUdeviceptr)address);
    if (!mapping.memory.is_virtual) return CUDA_ERROR_INVALID_VALUE;
    retain(mapping.handle);
    *handle = (uintptr_t)mapping.handle;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties, CUmemGenericAllocationHandle handle) {
    const Memory *memory = (Memory *)handle;
    *properties = (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                        .requestedHandleTypes = memory->handle_types,
                                        .location = {CU_MEM_LOCATION_TYPE_DEVICE, memory->device}};
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *exported, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    if (type != CU_MEM_HANDLE_TYPE_FABRIC || !(((Memory *)handle)->handle_types & type)) return CUDA_ERROR_INVALID_VALUE;
    export_memory((Memory *)handle, exported);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *exported,
                                        CUmemAllocationHandleType type) {
    REQUIRE_CONTEXT();
    *handle = (uintptr_t)import_memory(exported);
    return *handle ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// One range of addresses over several allocations, as torch's expandable segments are. It is never freed.
CUdeviceptr stand_in_map_chunks(size_t chunks, size_t chunk_bytes, bool with_fabric_handles) {
    CUdeviceptr start = reserve(0, chunks * chunk_bytes);
    for (size_t chunk = 0; chunk < chunks; chunk++) {
        Memory *memory = create_memory(chunk_bytes, current_device());
        memory->is_virtual = true;
        memory->handle_types = with_fabric_handles ? CU_MEM_HANDLE_TYPE_FABRIC : CU_MEM_HANDLE_TYPE_NONE;
        map(start + chunk * chunk_bytes, memory);
        release(memory);
    }
    return start;
}

// Questions about an address.

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *bytes, CUdeviceptr address) {
    REQUIRE_CONTEXT();
    Mapping mapping = mapping_at(address);
    if (start) *start = mapping.start;
    if (bytes) *bytes = mapping.memory.bytes;
    return mapping.start ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    Mapping mapping = mapping_at(address);
    const Memory *memory = &mapping.memory;
    bool is_known = mapping.start;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext *)value = is_known ? context_of(memory->device) : NULL; break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)value = is_known ? CU_MEMORYTYPE_DEVICE : 0; break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)value = is_known ? memory->device : CU_DEVICE_INVALID; break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: *(unsigned long long *)value = mapping.id; break;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: *(int *)value = is_known && !memory->is_virtual; break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)value = mapping.start; break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)value = memory->bytes; break;
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES: *(uint64_t *)value = memory->handle_types; break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: *(CUmemoryPool *)value = NULL; break;
    default: *(int *)value = 0;
    }
    return is_known ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values, CUdeviceptr address) {
    for (unsigned i = 0; i < count; i++) cuPointerGetAttribute(values[i], attributes[i], address);
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr address) { return CUDA_SUCCESS; }
CUresult cuMemHostRegister(void *start, size_t bytes, unsigned flags) { return CUDA_SUCCESS; }
CUresult cuMemHostUnregister(void *start) { return CUDA_SUCCESS; }

// Streams. They share one queue, and an event is a place in it.

typedef struct Job {
    struct Job *next;
    CUdeviceptr to, from;
    size_t bytes;
    CUstreamCallback callback;
    void *argument;
} Job;

struct CUevent_st {
    long jobs_before;
};

static Job *first_job, *last_job;
static _Atomic long jobs_queued, jobs_done;
static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t queue_changed = PTHREAD_COND_INITIALIZER;

static void *run_jobs(void *unused) {
    for (;;) {
        pthread_mutex_lock(&queue_lock);
        while (!first_job) pthread_cond_wait(&queue_changed, &queue_lock);
        Job *job = first_job;
        first_job = NULL;
        pthread_mutex_unlock(&queue_lock);
        usleep(LATE_US);
        for (Job *next; job; job = next) {
            if (job->callback) job->callback(NULL, CUDA_SUCCESS, job->argument);
            else memcpy((void *)job->to, (void *)job->from, job->bytes);
            next = job->next;
            free(job);
            jobs_done++;
        }
        pthread_mutex_lock(&queue_lock);
        pthread_cond_broadcast(&queue_changed);
        pthread_mutex_unlock(&queue_lock);
    }
}

static CUresult enqueue(Job fields) {
    Job *job = memcpy(malloc(sizeof fields), &fields, sizeof fields);
    pthread_t thread;
    pthread_mutex_lock(&queue_lock);
    if (!jobs_queued++ && pthread_create(&thread, NULL, run_jobs, NULL)) abort();
    if (first_job) last_job->next = job;
    else first_job = job;
    last_job = job;
    pthread_cond_broadcast(&queue_changed);
    pthread_mutex_unlock(&queue_lock);
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
    pthread_mutex_lock(&queue_lock);
    for (long end = jobs_queued; jobs_done < end;) pthread_cond_wait(&queue_changed, &queue_lock);
    pthread_mutex_unlock(&queue_lock);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    REQUIRE_CONTEXT();
    return *stream = malloc(1), CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { return free(stream), CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream stream) { return COUNT(stream_syncs, 1), cuCtxSynchronize(); }

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void *argument, unsigned flags) {
    return enqueue((Job){.callback = callback, .argument = argument});
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    REQUIRE_CONTEXT();
    return *event = calloc(1, sizeof **event), CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) { return free(event), CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) { return event->jobs_before = jobs_queued, CUDA_SUCCESS; }
CUresult cuEventQuery(CUevent event) { return jobs_done >= event->jobs_before ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY; }

// Copies.

static bool is_device_memory(CUdeviceptr start, size_t bytes) {
    return mapping_at(start).start && mapping_at(start + bytes - 1).start;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    REQUIRE_CONTEXT();
    COUNT(local_copies, 1);
    return enqueue((Job){.to = to, .from = from, .bytes = bytes});
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    REQUIRE_CONTEXT();
    Mapping target = mapping_at(to);
    if (to + bytes > target.start + target.memory.bytes || !is_device_memory(from, bytes))
        return COUNT(misuses, 1), CUDA_ERROR_INVALID_VALUE;
    if (!target.memory.is_peers) return cuMemcpyAsync(to, from, bytes, stream);
    COUNT(peer_copies, 1);
    COUNT(peer_copy_bytes, bytes);
    return enqueue((Job){.to = to, .from = from, .bytes = bytes});
}

CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *bytes, size_t count,
                            CUmemcpyAttributes *attributes, size_t *firsts, size_t attribute_count, CUstream stream) {
    CUresult result = CUDA_SUCCESS;
    if (stand_in_refuses_batches) return CUDA_ERROR_NOT_SUPPORTED;
    COUNT(batches, 1);
    for (size_t i = 0; i < count && !result; i++) result = cuMemcpyDtoDAsync(to[i], from[i], bytes[i], stream);
    return result;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
    return memcpy((void *)to, from, bytes), CUDA_SUCCESS;
}
