#version 450
// A chain of additions, in the graph's order.
#define PARAMETERS uint element_count;
#include "common.glsl"

CONSTANT(10, TERM_COUNT);
INPUT(1, float, x0)
INPUT(2, float, x1)
INPUT(3, float, x2)
INPUT(4, float, x3)
INPUT(5, float, x4)
INPUT(6, float, x5)
INPUT(7, float, x6)

void main() {
    uint i = get_group_index() * THREAD_COUNT + get_thread_index();
    if (i >= p.element_count) return;
    float sum = x0(i) + x1(i) + x2(i);
    if (TERM_COUNT > 3) sum += x3(i);
    if (TERM_COUNT > 4) sum += x4(i);
    if (TERM_COUNT > 5) sum += x5(i);
    if (TERM_COUNT > 6) sum += x6(i);
    Y(i) = sum;
}
