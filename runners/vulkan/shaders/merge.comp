#version 450
// Merges the splits of an attention. x is [row_count, split_count, head_count, head_dim + 2]: the weighted
// sums, then the maximum score, then the total weight.
#define PARAMETERS uint element_count, head_count, head_dim, split_count; float scale;
#include "common.glsl"

INPUT(1, float, x)

void main() {
    uint i = get_group_index() * THREAD_COUNT + get_thread_index();
    uint index = i;
    if (i >= p.element_count) return;
    uint feature = pop_digit(index, p.head_dim);
    uint head = pop_digit(index, p.head_count);
    uint stride = p.head_count * (p.head_dim + 2);
    uint first = index * p.split_count * stride + head * (p.head_dim + 2);
    float max_score = x(first + p.head_dim);
    float weight_total = 0;
    float sum = 0;
    for (uint split = 1; split < p.split_count; split++) {
        max_score = max(max_score, x(first + split * stride + p.head_dim));
    }
    for (uint split = 0; split < p.split_count; split++) {
        uint start = first + split * stride;
        float rescale = exp((x(start + p.head_dim) - max_score) * p.scale);
        weight_total += rescale * x(start + p.head_dim + 1);
        sum += rescale * x(start + feature);
    }
    Y(i) = sum / weight_total;
}
