// Stands in for NVIDIA's driver, runtime, cuBLAS and cuDNN. Device memory is host memory, and no kernel runs.
// What a GPU would have been asked to do goes into a log, which device.py reads.
// build.py adds a function that only logs its name for each one that onnxruntime needs and this file lacks.

#define _GNU_SOURCE
#include "stub.h"

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// Only shapes must survive a trip to the device. Larger copies are logged but not made, so results come down as zeros,
// never as what the memory held before. Pages that nothing touches cost no memory, so any model fits.
#define LARGEST_REAL_COPY (8 * sizeof(int64_t))

static const Gpu GPUS[] = {
    {"V100", "Tesla V100-SXM2-16GB", 7, 0, 80, 16384 * MiB, 96 * KiB, 0},
    {"T4", "Tesla T4", 7, 5, 40, 15360 * MiB, 64 * KiB, 1},
    {"A100", "NVIDIA A100-SXM4-40GB", 8, 0, 108, 40960 * MiB, 163 * KiB, 1},
    {"H100", "NVIDIA H100 80GB HBM3", 9, 0, 132, 81559 * MiB, 227 * KiB, 1},
    {"B200", "NVIDIA B200", 10, 0, 148, 183359 * MiB, 227 * KiB, 0},
};

const Gpu *gpu;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
__thread int last_error;

// device.py reads and sets these.
size_t stub_capacity, stub_allocated;
int stub_fatal_error, stub_driver_version = CUDA_VERSION;

__attribute__((constructor)) static void choose_gpu(void) {
    const char *choice = getenv("CUDA_STUB_GPU");
    for (size_t i = 0; choice && i < sizeof GPUS / sizeof *GPUS; i++) {
        if (strcmp(choice, GPUS[i].choice) == 0) gpu = &GPUS[i];
    }
    if (!gpu) {
        fputs("Set CUDA_STUB_GPU to one of the GPUs in stub.c.\n", stderr);
        exit(1);
    }
    stub_capacity = gpu->memory;
}

// ---- The log: a line for each event, of its kind, its thread, its stream, its bytes and its name

static FILE *log_file;

void stub_start_log(const char *path) {
    pthread_mutex_lock(&lock);
    log_file = fopen(path, "w");
    pthread_mutex_unlock(&lock);
}

void stub_stop_log(void) {
    pthread_mutex_lock(&lock);
    fclose(log_file);
    log_file = NULL;
    pthread_mutex_unlock(&lock);
}

// Returns the call's status: after a fatal error, every call fails.
int stub_log(const char *kind, const void *stream, size_t bytes, const char *name) {
    pthread_mutex_lock(&lock);
    if (log_file) fprintf(log_file, "%s %d %zu %zu %s\n", kind, gettid(), (size_t)stream, bytes, name);
    pthread_mutex_unlock(&lock);
    return stub_fatal_error;
}

// ---- Errors

int cudaPeekAtLastError(void) { return stub_fatal_error ? stub_fatal_error : last_error; }

int cudaGetLastError(void) {
    int error = cudaPeekAtLastError();
    last_error = SUCCESS;
    return error;
}

const char *cudaGetErrorString(int error) {
    if (error == OUT_OF_MEMORY) return "out of memory";
    if (error == NO_KERNEL_IMAGE) return "no kernel image is available for execution on the device";
    if (error == ILLEGAL_ADDRESS) return "an illegal memory access was encountered";
    return "invalid argument";
}

const char *cudaGetErrorName(int error) {
    if (error == OUT_OF_MEMORY) return "cudaErrorMemoryAllocation";
    if (error == NO_KERNEL_IMAGE) return "cudaErrorNoKernelImageForDevice";
    if (error == ILLEGAL_ADDRESS) return "cudaErrorIllegalAddress";
    return "cudaErrorInvalidValue";
}

const char *cublasGetStatusName(int error) { return "CUBLAS_STATUS_EXECUTION_FAILED"; }
const char *cublasGetStatusString(int error) { return "the function failed to launch on the GPU"; }
const char *cudnnGetErrorString(int error) { return "CUDNN_STATUS_EXECUTION_FAILED"; }

// ---- The device

int cudaGetDeviceProperties(DeviceProperties *properties, int device) {
    *properties = (DeviceProperties){
        .memory = gpu->memory,
        .major = gpu->major,
        .minor = gpu->minor,
        .multiprocessors = gpu->multiprocessors,
        .warp_size = 32,
        .registers_per_block = 65536,
        .threads_per_block = 1024,
        .threads_per_multiprocessor = 2048,
        .block_size = {1024, 1024, 64},
        .grid_size = {0x7FFFFFFF, 65535, 65535},
        .shared_memory_per_block = 48 * KiB,
        .shared_memory_per_multiprocessor = gpu->shared_memory,
        .shared_memory_on_request = gpu->shared_memory,
    };
    snprintf(properties->name, sizeof properties->name, "%s", gpu->name);
    return SUCCESS;
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {  // cudaDeviceAttr
        case 1:
            *value = 1024;
            break;  // threads in a block
        case 5:
            *value = 0x7FFFFFFF;
            break;  // blocks along x
        case 8:
            *value = 48 * KiB;
            break;  // shared memory of a block
        case 16:
            *value = gpu->multiprocessors;
            break;
        case 75:
            *value = gpu->major;
            break;
        case 76:
            *value = gpu->minor;
            break;
        case 81:
        case 97:
            *value = (int)gpu->shared_memory;
            break;
        default:
            *value = 0;
    }
    return SUCCESS;
}

int cudaSetDevice(int device) { return device == 0 ? SUCCESS : INVALID_VALUE; }
int cudaGetDevice(int *device) {
    *device = 0;
    return SUCCESS;
}
int cudaGetDeviceCount(int *count) {
    *count = 1;
    return SUCCESS;
}
int cudaDriverGetVersion(int *version) {
    *version = stub_driver_version;
    return SUCCESS;
}
int cudaRuntimeGetVersion(int *version) {
    *version = CUDA_VERSION;
    return SUCCESS;
}
size_t cudnnGetVersion(void) { return CUDNN_VERSION; }

int cuDeviceGet(int *device, int index) {
    *device = index;
    return cudaSetDevice(index);
}
int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuInit(unsigned flags) { return SUCCESS; }
int cuCtxSynchronize(void) { return stub_log("wait", NULL, 0, __func__); }
int cuDevicePrimaryCtxRetain(void **context, int device) { return SUCCESS; }
int cuCtxPushCurrent_v2(void *context) { return SUCCESS; }
int cuCtxPopCurrent_v2(void **context) { return SUCCESS; }
int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "%s", gpu->name);
    return SUCCESS;
}
int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    *bytes = gpu->memory;
    return SUCCESS;
}
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    return cudaDeviceGetAttribute(value, attribute, device);
}

// ---- Memory

typedef struct Block {
    char *start;
    size_t size;
    struct Block *next;
} Block;
static Block *device_blocks, *pinned_blocks;

static void *map_block(Block **blocks, size_t size) {
    char *start = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    Block *block = malloc(sizeof *block);
    pthread_mutex_lock(&lock);
    *block = (Block){start, size, *blocks};
    *blocks = block;
    pthread_mutex_unlock(&lock);
    return start;
}

// Returns the block's size.
static size_t unmap_block(Block **blocks, void *start) {
    pthread_mutex_lock(&lock);
    while (*blocks && (*blocks)->start != start) blocks = &(*blocks)->next;
    Block *block = *blocks;
    if (block) *blocks = block->next;
    pthread_mutex_unlock(&lock);
    if (!block) return 0;
    size_t size = block->size;
    munmap(start, size + 1);
    free(block);
    return size;
}

static int is_pinned(const char *address) {
    pthread_mutex_lock(&lock);
    Block *block = pinned_blocks;
    while (block && !(block->start <= address && address < block->start + block->size)) block = block->next;
    pthread_mutex_unlock(&lock);
    return block != NULL;
}

int cudaMalloc(void **start, size_t size) {
    if (stub_fatal_error) return stub_fatal_error;
    if (stub_allocated + size > stub_capacity) return last_error = OUT_OF_MEMORY;
    __atomic_add_fetch(&stub_allocated, size, __ATOMIC_SEQ_CST);
    *start = map_block(&device_blocks, size);
    return stub_log("allocate", NULL, size, __func__);
}

int cudaFree(void *start) {
    size_t size = unmap_block(&device_blocks, start);
    __atomic_sub_fetch(&stub_allocated, size, __ATOMIC_SEQ_CST);
    stub_log("wait", NULL, 0, __func__);
    return stub_log("free", NULL, size, __func__);
}

int cudaMallocHost(void **start, size_t size) {
    *start = map_block(&pinned_blocks, size);
    return SUCCESS;
}
int cudaHostAlloc(void **start, size_t size, unsigned flags) { return cudaMallocHost(start, size); }
int cudaFreeHost(void *start) {
    unmap_block(&pinned_blocks, start);
    return SUCCESS;
}

int cudaMemGetInfo(size_t *available, size_t *total) {
    *available = stub_capacity > stub_allocated ? stub_capacity - stub_allocated : 0;
    *total = gpu->memory;
    return stub_fatal_error;
}

int cuMemGetInfo_v2(size_t *available, size_t *total) { return cudaMemGetInfo(available, total); }

// ---- Copies

static int log_copy(void *target, size_t size, int direction, void *stream, const char *name) {
    if (direction == UPLOAD) return stub_log("upload", stream, size, name);
    if (direction != DOWNLOAD) return stub_log("copy", stream, size, name);
    // A download into ordinary memory returns only once the device has caught up, even if called asynchronous.
    if (!is_pinned(target)) stub_log("wait", stream, 0, name);
    return stub_log("download", stream, size, name);
}

int cudaMemcpyAsync(void *target, const void *source, size_t size, int direction, void *stream) {
    if (size <= LARGEST_REAL_COPY)
        memmove(target, source, size);
    else if (direction == DOWNLOAD)
        memset(target, 0, size);
    return log_copy(target, size, direction, stream, "cudaMemcpy");
}

int cudaMemcpy(void *target, const void *source, size_t size, int direction) {
    if (direction == UPLOAD) stub_log("wait", NULL, 0, __func__);
    return cudaMemcpyAsync(target, source, size, direction, NULL);
}

int cudaMemcpy2DAsync(void *target, size_t target_pitch, const void *source, size_t source_pitch, size_t width,
                      size_t height, int direction, void *stream) {
    return log_copy(target, width * height, direction, stream, __func__);
}

int cudaMemsetAsync(void *target, int value, size_t size, void *stream) {
    if (size <= LARGEST_REAL_COPY) memset(target, value, size);
    return stub_log("call", stream, size, "cudaMemset");
}

int cudaMemset(void *target, int value, size_t size) { return cudaMemsetAsync(target, value, size, NULL); }

// ---- Streams and events. A handle need only differ from every other.

static int create_handle(void **handle) {
    *handle = malloc(1);
    return stub_fatal_error;
}

int cudaStreamCreate(void **stream) { return create_handle(stream); }
int cudaStreamCreateWithFlags(void **stream, unsigned flags) { return create_handle(stream); }
int cudaEventCreate(void **event) { return create_handle(event); }
int cudaEventCreateWithFlags(void **event, unsigned flags) { return create_handle(event); }
int cublasCreate_v2(void **handle) { return create_handle(handle); }
int cublasLtCreate(void **handle) { return create_handle(handle); }
int cudnnCreate(void **handle) { return create_handle(handle); }

// The mode is logged in the place of the bytes.
int cublasSetMathMode(void *handle, int mode) { return stub_log("call", NULL, mode, __func__); }

int cudaStreamSynchronize(void *stream) { return stub_log("wait", stream, 0, __func__); }
int cudaEventSynchronize(void *event) { return stub_log("wait", NULL, 0, __func__); }
int cudaDeviceSynchronize(void) { return stub_log("wait", NULL, 0, __func__); }
int cudaStreamIsCapturing(void *stream, int *status) {
    *status = 0;
    return SUCCESS;
}
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) {
    function(data);
    return SUCCESS;
}

// cuDNN answers these through their last argument.
int cudnnGetReductionWorkspaceSize(void *handle, void *reduction, void *input, void *output, size_t *bytes) {
    *bytes = 0;
    return SUCCESS;
}

int cudnnGetReductionIndicesSize(void *handle, void *reduction, void *input, void *output, size_t *bytes) {
    *bytes = 0;
    return SUCCESS;
}
