#version 450
// Transposes one square tile in shared memory, so that both reads and writes are contiguous.
#define PARAMETERS uint row_count, column_count, x_stride, y_stride;
#include "common.glsl"

CONSTANT(10, TILE_SIZE);
INPUT(1, float, x)
shared float tile[TILE_SIZE * (TILE_SIZE + 1)];

void main() {
    uint index = get_group_index();
    uint first_column = pop_digit(index, CEIL_DIV(p.column_count, TILE_SIZE)) * TILE_SIZE;
    uint first_row = pop_digit(index, CEIL_DIV(p.row_count, TILE_SIZE)) * TILE_SIZE;
    uint matrix = index * p.x_stride * p.y_stride;
    uint minor = get_thread_index() % TILE_SIZE;
    UNROLLED(j, TILE_SIZE * TILE_SIZE / THREAD_COUNT) {
        uint major = (j * THREAD_COUNT + get_thread_index()) / TILE_SIZE;
        if (first_row + major < p.row_count && first_column + minor < p.column_count) {
            tile[major * (TILE_SIZE + 1) + minor] =
                x(matrix + (first_row + major) * p.x_stride + first_column + minor);
        }
    }
    barrier();
    UNROLLED(j, TILE_SIZE * TILE_SIZE / THREAD_COUNT) {
        uint major = (j * THREAD_COUNT + get_thread_index()) / TILE_SIZE;
        if (first_column + major < p.column_count && first_row + minor < p.row_count) {
            Y(matrix + (first_column + major) * p.y_stride + first_row + minor) =
                tile[minor * (TILE_SIZE + 1) + major];
        }
    }
}
