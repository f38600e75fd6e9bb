// What stub.c and kernels.c share, and the parts of CUDA's interface that they need.

#include <stddef.h>

#define KiB ((size_t)1 << 10)
#define MiB ((size_t)1 << 20)

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_KERNEL_IMAGE = 209, ILLEGAL_ADDRESS = 700 };
enum { UPLOAD = 1, DOWNLOAD = 2 };  // cudaMemcpyKind
enum { CUDA_VERSION = 13000, CUDNN_VERSION = 91400 };

typedef struct {
    const char *choice;  // the value of CUDA_STUB_GPU
    const char *name;
    int major, minor;  // compute capability
    int multiprocessors;
    size_t memory;
    size_t shared_memory;  // the most that one block may ask for
    int has_kernels;       // whether onnxruntime's wheel was compiled for it
} Gpu;

// CUDA 13's cudaDeviceProp, with padding in place of the fields that the stubs leave at zero.
typedef struct {
    char name[256];
    char skipped_identifiers[32];
    size_t memory, shared_memory_per_block;
    int registers_per_block, warp_size;
    size_t skipped_pitch;
    int threads_per_block, block_size[3], grid_size[3];
    size_t skipped_constant_memory;
    int major, minor;
    size_t skipped_alignments[2];
    int multiprocessors;
    char skipped_textures[216];
    int threads_per_multiprocessor;
    char skipped_caches[16];
    size_t shared_memory_per_multiprocessor;
    char skipped_features[40];
    size_t shared_memory_on_request;
    char skipped_rest[328];
} DeviceProperties;

extern const Gpu *gpu;
extern __thread int last_error;

int stub_log(const char *kind, const void *stream, size_t bytes, const char *name);
