#version 450
// The matrix product without shared memory: for groups with few outputs, where threads reuse no operands,
// and for software devices, whose shared memory is no faster than other memory.
#include "matmul.glsl"
#include "register_tile.glsl"

// The threads of a subgroup compute the same outputs: each loads some of the weights and shuffles them to the rest.
FLAG(17, SHUFFLE_WEIGHTS);

void main() {
    locate_tile();
    clear_results();
    for (; slice < end_slice; advance_slice()) {
        UNROLLED(j, REGISTER_COLUMNS) register_activations[j] = load_activations(get_register_column(j), 0);
#ifndef PLAIN
        if (SHUFFLE_WEIGHTS) {
            UNROLLED(iteration, REGISTER_OUTPUTS / SUBGROUP_SIZE) {
                vec4 lane_weights = load_weight_quad(get_weight_offset(iteration * SUBGROUP_SIZE +
                    gl_SubgroupInvocationID));
                UNROLLED(lane, SUBGROUP_SIZE) {
                    accumulate_products(iteration * SUBGROUP_SIZE + lane, subgroupShuffle(lane_weights, lane));
                }
            }
            continue;
        }
#endif
        UNROLLED(i, REGISTER_OUTPUTS) {
            accumulate_products(i, load_weight_quad(get_weight_offset(get_register_output(i))));
        }
    }
    store_results();
}
