/* resize.h on the GPU. A block computes one row of one output image. It filters vertically into shared memory, with
 * adjacent threads on adjacent pixels; then each thread filters that horizontally into its own output pixel. */
#include "resize.h"

#define SL_JOBS_PER_LAUNCH 32 /* the jobs are passed as kernel arguments, so nothing is allocated or copied */
#define SL_TILE_WIDTH 2048    /* source pixels in shared memory at a time */

typedef struct { sl_resize_job items[SL_JOBS_PER_LAUNCH]; } sl_resize_jobs;

/* Grid: (blocks across the width, height, jobs). out is [jobs][height][width][3]. */
extern "C" __global__ void sl_resize_kernel(const __grid_constant__ sl_resize_jobs jobs, sl_u8 *out) {
    __shared__ short line[3 * SL_TILE_WIDTH];
    const sl_resize_job job = jobs.items[blockIdx.z];
    const int thread_count = blockDim.x;
    const int first_x = blockIdx.x * thread_count;
    const int x = first_x + threadIdx.x;
    const sl_taps row_taps = sl_compute_taps(&job.y, blockIdx.y);
    const sl_taps last_taps = sl_compute_taps(&job.x, sl_clamp(first_x + thread_count - 1, 0, job.x.size - 1));
    const int source_end = last_taps.first + last_taps.count;
    sl_taps horizontal = sl_compute_taps(&job.x, sl_clamp(x, 0, job.x.size - 1));
    int horizontal_sum[3] = {0, 0, 0};

    for (int left = sl_compute_taps(&job.x, first_x).first; left < source_end; left += SL_TILE_WIDTH) {
        const int right = sl_clamp(left + SL_TILE_WIDTH, 0, source_end);
        for (int column = left + threadIdx.x; column < right; column += thread_count) {
            sl_taps vertical = row_taps;
            int vertical_sum[3] = {0, 0, 0};
            for (int k = 0; k < vertical.count; k++) {
                const int weight = sl_next_weight(&vertical);
                int rgb[3];
                sl_read_pixel(&job, column, vertical.first + k, rgb);
                for (int c = 0; c < 3; c++) vertical_sum[c] += weight * rgb[c];
            }
            for (int c = 0; c < 3; c++) line[3 * (column - left) + c] = (short)sl_round_vertical_sum(vertical_sum[c]);
        }
        __syncthreads();
        while (horizontal.position < horizontal.count && horizontal.first + horizontal.position < right) {
            const int offset = 3 * (horizontal.first + horizontal.position - left);
            const int weight = sl_next_weight(&horizontal);
            for (int c = 0; c < 3; c++) horizontal_sum[c] += weight * line[offset + c];
        }
        __syncthreads();
    }
    if (x >= job.x.size) return;
    sl_u8 *pixel = out + 3 * (((sl_i64)blockIdx.z * job.y.size + blockIdx.y) * job.x.size + x);
    const int is_padding = sl_is_padding(&job, x, blockIdx.y);
    for (int c = 0; c < 3; c++) pixel[c] = is_padding ? job.pad_color[c] : sl_round_horizontal_sum(horizontal_sum[c]);
}
