// Linear layers and both convolutions as one matrix product, [outputs, K] by [K, columns], with no im2col.
// A column is a row of a sequence, or a time step of a signal. K is processed in slices: BLOCK_SIZE input
// channels at one tap. A transposed convolution is an ordinary one with `phase_count` outputs per channel,
// which are stored interleaved.
#define PARAMETERS                                                                  \
    float first_attr, second_attr;                                                  \
    uint group_count, output_count, column_count, input_count;                      \
    uint weight_stride, x_stride, y_stride;                                         \
    uint tap_count, stride, dilation, pad, phase_count, trim, split_count, part_size;
#include "common.glsl"
#include "epilogue.glsl"
#include "weights.glsl"

FLAG(10, IS_CONVOLUTION);  // x and y are [channels, length], not [rows, features]
FLAG(11, IS_TRANSPOSED);
FLAG(9, DEPTHWISE);  // a group has one input channel
CONSTANT(12, BLOCK_SIZE);
CONSTANT(13, TILE_OUTPUTS);
CONSTANT(14, TILE_COLUMNS);
const uint QUAD_COUNT = BLOCK_SIZE / 4;

VECTOR_INPUT(1, x)

// The workgroup's tile and its range of slices. Each split of the sum is stored as a separate part of y.
uint first_output, first_column, conv_group, split, slice, end_slice, slice_channel, slice_tap;

void locate_tile() {
    uint index = get_group_index();
    uint slice_count = CEIL_DIV(p.input_count, BLOCK_SIZE) * p.tap_count;
    first_output = pop_digit(index, CEIL_DIV(p.output_count, TILE_OUTPUTS)) * TILE_OUTPUTS;
    first_column = pop_digit(index, CEIL_DIV(p.column_count, TILE_COLUMNS)) * TILE_COLUMNS;
    conv_group = pop_digit(index, p.group_count);
    split = index;
    slice = split * slice_count / p.split_count;
    end_slice = (split + 1) * slice_count / p.split_count;
    slice_channel = slice / p.tap_count * BLOCK_SIZE;
    slice_tap = slice % p.tap_count;
}

void advance_slice() {
    slice++;
    bool wraps = !IS_CONVOLUTION || slice_tap + 1 == p.tap_count;
    slice_tap = wraps ? 0 : slice_tap + 1;
    slice_channel += wraps ? BLOCK_SIZE : 0;
}

// Returns the offset of the slice's weights, in quads, for one output of the tile.
uint get_weight_offset(uint output_index) {
    return (conv_group * p.output_count + min(first_output + output_index, p.output_count - 1)) *
        (p.weight_stride / 4) + slice * QUAD_COUNT;
}

// Loads four channels of the slice, at one column of the tile. Here ALIGNED means that every block is complete.
vec4 load_activations(uint column, uint quad) {
    uint channel = slice_channel + quad * 4;
    int remaining = ALIGNED ? 4 : DEPTHWISE ? 1 : int(p.input_count) - int(channel);
    if (!IS_CONVOLUTION) return x4(min(first_column + column, p.column_count - 1) * p.x_stride + channel, remaining);
    uint step = (first_column + column) * p.stride + slice_tap * p.dilation - p.pad;  // wraps below zero
    uint index = (conv_group * p.input_count + channel) * p.x_stride + step;
    vec4 values = vec4(0);
    UNROLLED(j, 4) if (step < p.x_stride && remaining > int(j)) values[j] = x(index + j * p.x_stride);
    return values;
}

// Returns (output or column, part) for a thread's nth load of a slice that has `part_count` parts along K.
// Adjacent threads read adjacent memory.
uvec2 get_weight_load_index(uint n, uint part_count) {
    return uvec2(n * (THREAD_COUNT / part_count) + get_thread_index() / part_count, get_thread_index() % part_count);
}

uvec2 get_column_load_index(uint n, uint part_count) {
    if (!IS_CONVOLUTION) return get_weight_load_index(n, part_count);
    if (THREAD_COUNT < TILE_COLUMNS) {
        return uvec2(n * THREAD_COUNT % TILE_COLUMNS + get_thread_index(), n * THREAD_COUNT / TILE_COLUMNS);
    }
    return uvec2(get_thread_index() % TILE_COLUMNS, n * (THREAD_COUNT / TILE_COLUMNS) +
        get_thread_index() / TILE_COLUMNS);
}

struct StoreTarget {
    bool in_bounds;
    uint element, channel;  // valid indices for loads, even if in_bounds is false
};

StoreTarget get_store_target(uint output_index, uint column) {
    output_index += first_output;
    column += first_column;
    uint channel = conv_group * p.output_count + min(output_index, p.output_count - 1);
    uint step = column;
    if (IS_TRANSPOSED) step = column * p.phase_count + pop_digit(channel, p.phase_count) - p.trim;
    bool in_bounds = output_index < p.output_count && (IS_CONVOLUTION ? step < p.y_stride : column < p.column_count);
    uint element = IS_CONVOLUTION ? channel * p.y_stride + step : column * p.y_stride + channel;
    return StoreTarget(in_bounds, in_bounds ? split * p.part_size + element : 0, channel);
}

// Stores four results at once, so that the epilogue's loads overlap.
void store_quad(vec4 values, uvec4 outputs, uvec4 columns, uint count) {
    StoreTarget targets[4];
    UNROLLED(j, 4) if (j < count) {
        targets[j] = get_store_target(outputs[j], columns[j]);
        values[j] = apply_epilogue(values[j], targets[j].element, targets[j].channel);
    }
    UNROLLED(j, 4) if (j < count && targets[j].in_bounds) Y(targets[j].element) = values[j];
}
