#version 450
// RMS norm, or layer norm if CENTRED. One cluster processes one row.
#define PARAMETERS uint row_count, width; float eps;
#include "common.glsl"
const uint SUM_COUNT = 1;
#include "cluster.glsl"

FLAG(10, CENTRED);
VECTOR_INPUT(1, x)
VECTOR_INPUT(2, gain)
VECTOR_INPUT(3, shift)

#define FOR_EACH_QUAD(i, remaining) \
    for (int i = int(get_lane_index()) * 4, remaining; (remaining = int(p.width) - i) > 0; i += int(CLUSTER_SIZE) * 4)

float compute_cluster_mean(vec4 values) {
    sums[0] = values.x + values.y + (values.z + values.w);
    reduce_sums();
    return sums[0] / p.width;
}

void main() {
    uint row = get_group_index() * CLUSTER_COUNT + get_cluster_index();
    uint start = min(row, p.row_count - 1) * p.width;
    float mean = 0;
    if (CENTRED) {
        vec4 total = vec4(0);
        FOR_EACH_QUAD(i, remaining) total += x4(start + i, remaining);
        mean = compute_cluster_mean(total);
    }
    vec4 squares = vec4(0);
    FOR_EACH_QUAD(i, remaining) {
        vec4 centred = x4(start + i, remaining) - mean * vec4(lessThan(ivec4(0, 1, 2, 3), ivec4(remaining)));
        squares += centred * centred;
    }
    float scale = inversesqrt(compute_cluster_mean(squares) + p.eps);
    if (row >= p.row_count) return;
    FOR_EACH_QUAD(i, remaining) {
        vec4 values = (x4(start + i, remaining) - mean) * scale * gain4(i, remaining);
        if (CENTRED) values += shift4(i, remaining);
        UNROLLED(j, 4) if (ALIGNED || remaining > int(j)) Y(start + i + j) = values[j];
    }
}
