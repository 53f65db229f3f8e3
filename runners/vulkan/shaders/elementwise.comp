#version 450
// y = epilogue(x), where x may consist of several parts to be summed. With an empty epilogue it is a copy.
#define PARAMETERS                                                                              \
    float first_attr, second_attr;                                                              \
    uint element_count, channel_count, channel_length, part_count;
#include "common.glsl"
#include "epilogue.glsl"

CONSTANT(10, VALUES_PER_THREAD);
FLAG(11, SUM_PARTS);
INPUT(1, float, x)

void main() {
    uint first = get_group_index() * THREAD_COUNT * VALUES_PER_THREAD + get_thread_index();
    float values[VALUES_PER_THREAD];
    UNROLLED(j, VALUES_PER_THREAD) {
        uint i = min(first + j * THREAD_COUNT, p.element_count - 1);
        float value = x(i);
        if (SUM_PARTS) for (uint part = 1; part < p.part_count; part++) value += x(part * p.element_count + i);
        values[j] = apply_epilogue(value, i, i / p.channel_length % p.channel_count);
    }
    UNROLLED(j, VALUES_PER_THREAD) {
        if (first + j * THREAD_COUNT < p.element_count) Y(first + j * THREAD_COUNT) = values[j];
    }
}
