#version 450
// The matrix product in f32, through shared memory. The next slice is fetched while this one is multiplied.
#include "matmul.glsl"
#include "register_tile.glsl"

const uint WEIGHT_LOAD_COUNT = TILE_OUTPUTS * QUAD_COUNT / THREAD_COUNT;
const uint COLUMN_LOAD_COUNT = TILE_COLUMNS * QUAD_COUNT / THREAD_COUNT;
const uint WEIGHT_PITCH = TILE_OUTPUTS + 2;
const uint COLUMN_PITCH = TILE_COLUMNS + 2;  // the padding avoids bank conflicts

shared vec4 staged_weights[QUAD_COUNT * WEIGHT_PITCH], staged_columns[QUAD_COUNT * COLUMN_PITCH];
vec4 fetched_weights[WEIGHT_LOAD_COUNT], fetched_columns[COLUMN_LOAD_COUNT];

void fetch_slice() {
    UNROLLED(i, WEIGHT_LOAD_COUNT) {
        uvec2 index = get_weight_load_index(i, QUAD_COUNT);
        fetched_weights[i] = load_weight_quad(get_weight_offset(index.x) + index.y);
    }
    UNROLLED(i, COLUMN_LOAD_COUNT) {
        uvec2 index = get_column_load_index(i, QUAD_COUNT);
        fetched_columns[i] = load_activations(index.x, index.y);
    }
}

void stage_slice() {
    UNROLLED(i, WEIGHT_LOAD_COUNT) {
        uvec2 index = get_weight_load_index(i, QUAD_COUNT);
        staged_weights[index.y * WEIGHT_PITCH + index.x] = fetched_weights[i];
    }
    UNROLLED(i, COLUMN_LOAD_COUNT) {
        uvec2 index = get_column_load_index(i, QUAD_COUNT);
        staged_columns[index.y * COLUMN_PITCH + index.x] = fetched_columns[i];
    }
}

void main() {
    locate_tile();
    clear_results();
    fetch_slice();
    while (slice < end_slice) {
        stage_slice();
        barrier();
        advance_slice();
        if (slice < end_slice) fetch_slice();
        [[dont_unroll]] for (uint quad = 0; quad < QUAD_COUNT; quad++) {  // unrolled, it can take seconds to compile
            UNROLLED(j, REGISTER_COLUMNS) {
                register_activations[j] = staged_columns[quad * COLUMN_PITCH + get_register_column(j)];
            }
            UNROLLED(i, REGISTER_OUTPUTS) {
                accumulate_products(i, staged_weights[quad * WEIGHT_PITCH + get_register_output(i)]);
            }
        }
        barrier();
    }
    store_results();
}
