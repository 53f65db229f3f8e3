#version 450
// A linear layer on a few rows, limited by the bandwidth for its weights. A cluster computes OUTPUT_COUNT
// outputs of ROW_COUNT rows. The RMS norm that produces x, and a SwiGLU of the result, can be fused.
#define PARAMETERS                                                                              \
    float first_attr, second_attr, eps;                                                         \
    uint output_count, column_count, input_count, weight_stride, x_stride, y_stride;
#include "common.glsl"
#include "epilogue.glsl"
#include "weights.glsl"

CONSTANT(10, ROW_COUNT);
CONSTANT(11, OUTPUT_COUNT);
CONSTANT(12, PREFETCH_DEPTH);  // loads of each weight row that a thread has in flight
FLAG(13, NORMALISE);
FLAG(14, GATED);  // the outputs come in pairs: a SwiGLU's gate, then its `up`
FLAG(15, FULL_ITERATIONS);  // every iteration of the loop is full, so there is no branch between its loads
FLAG(16, SINGLE_ROW_BLOCK);
const uint PRODUCT_COUNT = ROW_COUNT * OUTPUT_COUNT;
const uint SUM_COUNT = PRODUCT_COUNT + (NORMALISE ? ROW_COUNT : 0);
#include "cluster.glsl"

VECTOR_INPUT(1, x)
VECTOR_INPUT(7, norm_gain)

const uint SUMS_PER_STORE = GATED ? 2 : 1;
const uint STORE_COUNT = CEIL_DIV(PRODUCT_COUNT, SUMS_PER_STORE * CLUSTER_SIZE);
uint first_row, first_output;

// The source and the destination of one store of a lane.
struct StoreTarget {
    bool in_bounds;
    uint sum, channel, element;
};

StoreTarget get_store_target(uint store_index) {
    uint sum = (store_index * CLUSTER_SIZE + get_lane_index()) * SUMS_PER_STORE;
    uint row = first_row + sum / OUTPUT_COUNT;
    uint output_index = first_output + sum % OUTPUT_COUNT;
    bool in_bounds = sum < PRODUCT_COUNT && row < p.column_count && output_index < p.output_count;
    return StoreTarget(in_bounds, sum, output_index / SUMS_PER_STORE, row * p.y_stride +
        output_index / SUMS_PER_STORE);
}

void main() {
    uint index = get_group_index();
    uint quad_count = CEIL_DIV(p.input_count, 4);
    first_row = SINGLE_ROW_BLOCK ? 0 : pop_digit(index, CEIL_DIV(p.column_count, ROW_COUNT)) * ROW_COUNT;
    first_output = (index * CLUSTER_COUNT + get_cluster_index()) * OUTPUT_COUNT;
    float addends[STORE_COUNT];  // loaded early, so that their latency overlaps that of the weights
    UNROLLED(store_index, STORE_COUNT) {
        StoreTarget target = get_store_target(store_index);
        addends[store_index] = ADDEND != ABSENT && target.in_bounds ? load_addend(target.element, target.channel) : 0;
    }
    clear_sums();
    [[dont_unroll]] for (uint start = get_lane_index(); start < quad_count; start += PREFETCH_DEPTH * CLUSTER_SIZE) {
        vec4 weights[PREFETCH_DEPTH * OUTPUT_COUNT];
        UNROLLED(a, PREFETCH_DEPTH) UNROLLED(o, OUTPUT_COUNT) {
            uint row = min(first_output + o, p.output_count - 1) * (p.weight_stride / 4);
            uint quad = start + a * CLUSTER_SIZE;
            weights[a * OUTPUT_COUNT + o] =
                load_weight_quad(row + (FULL_ITERATIONS ? quad : min(quad, quad_count - 1)));
        }
        UNROLLED(a, PREFETCH_DEPTH) UNROLLED(r, ROW_COUNT) {
            uint k = (start + a * CLUSTER_SIZE) * 4;
            uint offset = min(first_row + r, p.column_count - 1) * p.x_stride + k;
            int remaining = FULL_ITERATIONS ? 4 : int(p.input_count) - int(k);
            vec4 values = x4(offset, remaining);
            if (NORMALISE) {
                sums[PRODUCT_COUNT + r] = accumulate_dot(sums[PRODUCT_COUNT + r], values, values);
                values *= norm_gain4(k, remaining);
            }
            UNROLLED(o, OUTPUT_COUNT) {
                sums[r * OUTPUT_COUNT + o] =
                    accumulate_dot(sums[r * OUTPUT_COUNT + o], weights[a * OUTPUT_COUNT + o], values);
            }
        }
    }
    reduce_partial_sums();
    UNROLLED(store_index, STORE_COUNT) {
        StoreTarget target = get_store_target(store_index);
        if (target.in_bounds) {
            float scale = NORMALISE ? inversesqrt(get_cluster_total(PRODUCT_COUNT +
                target.sum / OUTPUT_COUNT) / p.input_count + p.eps) : 1;
            float value = get_cluster_total(target.sum) * scale;
            if (GATED) value = silu(value) * (get_cluster_total(target.sum + 1) * scale);
            Y(target.element) = apply_epilogue_without_addend(value, target.element, target.channel) +
                addends[store_index];
        }
    }
}
