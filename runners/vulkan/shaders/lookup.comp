#version 450
// Gathers rows from a table (an embedding) or scatters them into one (a KV write). The bound part of the
// table has `table_row_count` rows, starting at `first_row`; other dispatches handle the other ids.
#define PARAMETERS uint element_count, width, first_row, table_row_count;
#include "common.glsl"
#include "weights.glsl"

FLAG(10, SCATTER);
INPUT(1, uint, ids)

void main() {
    uint i = get_group_index() * THREAD_COUNT + get_thread_index();
    if (i >= p.element_count) return;
    uint row = ids(i / p.width) - p.first_row;
    uint table_index = row * p.width + i % p.width;
    if (row < p.table_row_count) Y(SCATTER ? table_index : i) = load_weight(SCATTER ? i : table_index);
}
