/* Crop, antialiased resize and color conversion: the arithmetic that C and CUDA share.
 *
 * The filters and their supports are Pillow's. The vertical pass is first, since it reads memory sequentially.
 * Weights are 14-bit integers that sum to exactly one, so a uniform color stays uniform. The result of the vertical
 * pass keeps six fractional bits. */
#ifndef SIDELIGHT_RESIZE_H
#define SIDELIGHT_RESIZE_H

#include "portable.h"

#define SL_WEIGHT_BITS 14
#define SL_FRACTION_BITS 6

/* In the order of `Filter` in sdk/kernels/resize.py. */
enum { SL_BILINEAR, SL_BICUBIC, SL_NEAREST, SL_LANCZOS, SL_ALIASED /* bilinear over two pixels, for previews */ };

/* In source pixels. An output pixel's center that is on the boundary of two source pixels selects the second. */
#define SL_NEAREST_TOLERANCE 1e-9

typedef struct {
    double start;  /* where the output begins, in source pixels */
    double step;   /* the width of an output pixel, in source pixels */
    int low, high; /* no source pixel outside [low, high) is read */
    int size;      /* the number of output pixels */
    int filter;
} sl_axis;

typedef struct {
    const sl_u8 *origin; /* the red (or luma) sample of pixel (0, 0) */
    const sl_u8 *chroma; /* NV12's plane of U and V, with the same strides; otherwise null */
    sl_i64 row_stride, pixel_stride, channel_stride; /* in bytes, of either sign */
    sl_axis x, y;
    int is_padded;      /* whether an output pixel whose center is outside [low, high) gets pad_color */
    sl_u8 pad_color[3]; /* RGB */
    sl_u8 nv12_flags;   /* SL_BT709 and SL_FULL_RANGE; with neither, BT.601 with limited range */
} sl_resize_job;

enum { SL_BT709 = 1, SL_FULL_RANGE = 2 };

/* The coefficients, but not y_offset, have 16 fractional bits. */
typedef struct {
    int y_offset, y_scale, v_to_red, u_to_green, v_to_green, u_to_blue;
} sl_yuv_matrix;

SL_SHARED sl_yuv_matrix sl_get_yuv_matrix(int flags) {
    const sl_yuv_matrix bt601 = {16, 76309, 104597, 25675, 53279, 132201};
    const sl_yuv_matrix bt709 = {16, 76309, 117489, 13975, 34925, 138438};
    const sl_yuv_matrix bt601_full = {0, 65536, 91881, 22553, 46802, 116130};
    const sl_yuv_matrix bt709_full = {0, 65536, 103206, 12276, 30679, 121609};
    if (flags & SL_FULL_RANGE) return flags & SL_BT709 ? bt709_full : bt601_full;
    return flags & SL_BT709 ? bt709 : bt601;
}

/* Read source pixel (x, y) as RGB. */
SL_SHARED void sl_read_pixel(const sl_resize_job *job, int x, int y, int rgb[3]) {
    const sl_u8 *pixel = job->origin + y * job->row_stride + x * job->pixel_stride;
    if (!job->chroma) {
        for (int c = 0; c < 3; c++) rgb[c] = pixel[c * job->channel_stride];
        return;
    }
    const sl_u8 *uv = job->chroma + (y >> 1) * job->row_stride + (x & ~1) * job->pixel_stride;
    const sl_yuv_matrix matrix = sl_get_yuv_matrix(job->nv12_flags);
    const int luma = matrix.y_scale * (pixel[0] - matrix.y_offset) + 32768;
    const int u = uv[0] - 128;
    const int v = uv[job->pixel_stride] - 128;
    rgb[0] = sl_clamp((luma + matrix.v_to_red * v) >> 16, 0, 255);
    rgb[1] = sl_clamp((luma - matrix.u_to_green * u - matrix.v_to_green * v) >> 16, 0, 255);
    rgb[2] = sl_clamp((luma + matrix.u_to_blue * u) >> 16, 0, 255);
}

/* Return sinc(d) sinc(d / 3) for d in [0, 3). With t = pi d / 3 and q = sin(t) / t, the triple-angle formula makes it
 * q^2 (1 - 4 q^2 t^2 / 3). q is a Taylor series, because sinf rounds differently in C and in CUDA. */
SL_SHARED float sl_evaluate_lanczos(float d) {
    const float t = 1.04719755f * d;
    float q = 1;
    for (int n = 14; n > 0; n -= 2) q = 1 - q * t * t * (1.0f / (n * (n + 1)));
    return q * q * (1 - (4.0f / 3) * q * q * t * t);
}

SL_SHARED float sl_evaluate_filter(int filter, float distance) {
    const float d = fabsf(distance);
    if (filter == SL_LANCZOS) return d < 3 ? sl_evaluate_lanczos(d) : 0;
    if (filter != SL_BICUBIC) return d < 1 ? 1 - d : 0;
    if (d < 1) return (1.5f * d - 2.5f) * d * d + 1;
    return d < 2 ? ((2.5f - 0.5f * d) * d - 4) * d + 2 : 0;
}

/* Return how many source pixels one unit of the filter covers. */
SL_SHARED double sl_get_filter_scale(const sl_axis *axis) {
    return axis->step > 1 && axis->filter != SL_ALIASED ? axis->step : 1;
}

/* Return the filter's radius in source pixels. */
SL_SHARED double sl_get_filter_radius(const sl_axis *axis) {
    if (axis->filter == SL_NEAREST) return 0.5;
    if (axis->filter == SL_LANCZOS) return sl_get_filter_scale(axis) * 3;
    return sl_get_filter_scale(axis) * (axis->filter == SL_BICUBIC ? 2 : 1);
}

/* Return the center of an output pixel, in source pixels. */
SL_SHARED double sl_compute_center(const sl_axis *axis, int output_index) {
    const double center = axis->start + (output_index + 0.5) * axis->step;
    return axis->filter == SL_NEAREST ? center + SL_NEAREST_TOLERANCE : center;
}

SL_SHARED int sl_is_padding(const sl_resize_job *job, int x, int y) {
    if (!job->is_padded) return 0;
    const double center_x = sl_compute_center(&job->x, x);
    const double center_y = sl_compute_center(&job->y, y);
    return center_x < job->x.low || center_x >= job->x.high || center_y < job->y.low || center_y >= job->y.high;
}

/* The source pixels that contribute to one output pixel, and an iterator over their weights. */
typedef struct {
    int first, count, filter;
    int position;    /* the number of weights returned so far */
    int rounded_sum; /* their sum */
    float offset;    /* from the output pixel's center to the first tap, in source pixels */
    float step;      /* filter units per source pixel */
    float scale;     /* normalizes the filter's values to integer weights */
    float sum;       /* of the filter's values so far */
} sl_taps;

SL_SHARED sl_taps sl_compute_taps(const sl_axis *axis, int output_index) {
    /* In the padding, Lanczos taps can sum to nearly zero, and their normalized weights would overflow. */
    double center = sl_compute_center(axis, output_index);
    if (center < axis->low) center = axis->low;
    if (center > axis->high) center = axis->high;
    const double radius = sl_get_filter_radius(axis);
    sl_taps taps;
    taps.first = sl_clamp((int)(center - radius + 0.5), axis->low, axis->high - 1);
    taps.count = sl_clamp((int)(center + radius + 0.5), taps.first + 1, axis->high) - taps.first;
    taps.filter = axis->filter;
    taps.step = 1 / (float)sl_get_filter_scale(axis);
    taps.offset = (float)(taps.first + 0.5 - center);
    float total = 0;
    for (int k = 0; k < taps.count; k++) total += sl_evaluate_filter(taps.filter, (taps.offset + k) * taps.step);
    taps.scale = total > 1e-3f ? (1 << SL_WEIGHT_BITS) / total : 0;
    taps.sum = 0;
    taps.position = 0;
    taps.rounded_sum = 0;
    return taps;
}

/* Return the next tap's weight. Rounding the running sum, not each weight, makes the weights sum to exactly one. */
SL_SHARED int sl_next_weight(sl_taps *taps) {
    const int previous_sum = taps->rounded_sum;
    taps->sum += sl_evaluate_filter(taps->filter, (taps->offset + taps->position) * taps->step);
    taps->position++;
    taps->rounded_sum =
        taps->position == taps->count ? 1 << SL_WEIGHT_BITS : (int)floorf(taps->sum * taps->scale + 0.5f);
    return taps->rounded_sum - previous_sum;
}

SL_SHARED int sl_round_vertical_sum(int sum) {
    const int shift = SL_WEIGHT_BITS - SL_FRACTION_BITS;
    return sl_clamp((sum + (1 << (shift - 1))) >> shift, 0, 255 << SL_FRACTION_BITS);
}

SL_SHARED sl_u8 sl_round_horizontal_sum(int sum) {
    const int shift = SL_WEIGHT_BITS + SL_FRACTION_BITS;
    return (sl_u8)sl_clamp((sum + (1 << (shift - 1))) >> shift, 0, 255);
}

#endif
