/* A minimal CUDA emulation that runs the .cu files on a CPU, for tests of their indexing and their barriers.
 * Each thread of a block is a fiber that runs alone from one barrier to the next, the last thread first,
 * so a missing barrier gives a wrong result. It does not model a real GPU's speed or memory model. */
#include <math.h>
#include <ucontext.h>

#include <functional>
#include <utility>
#include <vector>

#define __CUDACC__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __shared__ static

constexpr size_t MAX_THREAD_COUNT = 1024;
constexpr size_t STACK_BYTES = 1 << 15;

static struct { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;
static ucontext_t scheduler, fibers[MAX_THREAD_COUNT];
static std::function<void()> thread_body;
static bool finished[MAX_THREAD_COUNT];

static void __syncthreads() { swapcontext(&fibers[threadIdx.x], &scheduler); }
static void __syncwarp() { __syncthreads(); }

static float __shfl_xor_sync(unsigned, float value, int mask) {
    static float lane_values[32];
    lane_values[threadIdx.x] = value;
    __syncthreads();
    const float other = lane_values[threadIdx.x ^ mask];
    __syncthreads();
    return other;
}

static void run_thread() {
    thread_body();
    finished[threadIdx.x] = true;
}

static void run_block() {
    static std::vector<char> stacks(MAX_THREAD_COUNT * STACK_BYTES);
    for (unsigned t = 0; t < blockDim.x; t++) {
        getcontext(&fibers[t]);
        fibers[t].uc_stack = {&stacks[t * STACK_BYTES], 0, STACK_BYTES};
        fibers[t].uc_link = &scheduler;
        finished[t] = false;
        makecontext(&fibers[t], run_thread, 0);
    }
    for (bool running = true; std::exchange(running, false);)
        for (unsigned t = blockDim.x; t--;) {
            if (finished[t]) continue;
            threadIdx.x = t;
            swapcontext(&scheduler, &fibers[t]);
            running = true;
        }
}

template <class... Parameter, size_t... k>
static int run_grid(void (*kernel)(Parameter...), void **arguments, const int *sizes, std::index_sequence<k...>) {
    if (sizes[sizeof...(k)] || ((sizes[k] != sizeof(Parameter)) || ...)) return 1;
    thread_body = [=] { kernel(*static_cast<Parameter *>(arguments[k])...); };
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) run_block();
    return 0;
}

/* `shape` is the grid's three dimensions, then the block size. `sizes` is each argument's size in bytes, then 0.
 * Returns nonzero if the arguments do not match the kernel's parameters. */
template <class... Parameter>
static int launch(void (*kernel)(Parameter...), const unsigned *shape, void **arguments, const int *sizes) {
    gridDim = {shape[0], shape[1], shape[2]};
    blockDim = {shape[3], 1, 1};
    return run_grid(kernel, arguments, sizes, std::index_sequence_for<Parameter...>{});
}

#define EXPORT_LAUNCH(kernel) \
    extern "C" int launch_kernel(const unsigned *shape, void **arguments, const int *sizes) { \
        return launch(kernel, shape, arguments, sizes); \
    }
