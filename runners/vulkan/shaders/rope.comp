#version 450
// RoPE, optionally with an RMS norm of each head before it and a KV write after it.
// One cluster processes one head.
#define PARAMETERS uint row_count, head_count, half_head_dim, cache_row_count; float eps;
#include "common.glsl"
#include "functions.glsl"
const uint SUM_COUNT = 1;
#include "cluster.glsl"

FLAG(10, NORMALISE);
FLAG(11, SCATTER);
INPUT(1, float, x)
INPUT(2, float, gain)
INPUT(3, int, positions)
INPUT(4, float, frequencies)

#define FOR_EACH_PAIR(i) for (uint i = get_lane_index(); i < p.half_head_dim; i += CLUSTER_SIZE)

void main() {
    uint index = get_group_index() * CLUSTER_COUNT + get_cluster_index();
    uint head = min(index, p.row_count * p.head_count - 1);
    uint start = head * 2 * p.half_head_dim;
    int position = positions(head / p.head_count);
    float scale = 1;
    if (NORMALISE) {
        clear_sums();
        FOR_EACH_PAIR(i) {
            vec2 pair = vec2(x(start + i), x(start + p.half_head_dim + i));
            sums[0] += dot(pair, pair);
        }
        reduce_sums();
        scale = inversesqrt(sums[0] / (2 * p.half_head_dim) + p.eps);
    }
    if (index != head || (SCATTER && uint(position) >= p.cache_row_count)) return;
    uint target = SCATTER ? (position * p.head_count + head % p.head_count) * 2 * p.half_head_dim : start;
    FOR_EACH_PAIR(i) {
        vec2 pair = vec2(x(start + i), x(start + p.half_head_dim + i));
        if (NORMALISE) pair = pair * scale * vec2(gain(i), gain(p.half_head_dim + i));
        vec2 rotation = compute_cosine_and_sine(position * frequencies(i));
        Y(target + i) = pair.x * rotation.x - pair.y * rotation.y;
        Y(target + p.half_head_dim + i) = pair.y * rotation.x + pair.x * rotation.y;
    }
}
