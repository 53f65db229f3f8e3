// Definitions that every kernel includes. The host looks up constants, parameters and buffers by name.
// A kernel defines PARAMETERS before it includes this file. A quad is four consecutive values.
#extension GL_EXT_control_flow_attributes : require
#ifndef PLAIN
#extension GL_KHR_shader_subgroup_shuffle : require
#endif

// On a software device, the cost of a load depends on its component count, not on the component width.
#ifdef WIDE
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#define TWO_WORDS uint64_t
#define FOUR_FLOATS u64vec2
uvec2 to_words(uint64_t loaded) { return unpackUint2x32(loaded); }
vec4 to_floats(u64vec2 loaded) { return uintBitsToFloat(uvec4(to_words(loaded.x), to_words(loaded.y))); }
#else
#define TWO_WORDS uvec2
#define FOUR_FLOATS vec4
#define to_words(loaded) (loaded)
#define to_floats(loaded) (loaded)
#endif

#define CONSTANT(id, name) layout(constant_id = id) const uint name = 1
#define FLAG(id, name) layout(constant_id = id) const bool name = false
#define UNROLLED(i, count) [[unroll]] for (uint i = 0; i < (count); i++)
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

layout(local_size_x_id = 0) in;
CONSTANT(0, THREAD_COUNT);
CONSTANT(1, SUBGROUP_SIZE);  // 1 without subgroup operations
FLAG(2, ALIGNED);  // every quad is complete, and starts at a multiple of four

layout(push_constant) uniform Parameters {
    uint base[8];  // the offset of each tensor in its binding, whose own start is aligned
    uint first_group;  // a long dispatch is split into several
    PARAMETERS
} p;

#define INPUT(slot, type, name)                                                                                 \
    layout(binding = slot) restrict readonly buffer name##_block { type data[]; } name##_buffer;                \
    type name(uint i) { return name##_buffer.data[p.base[slot] + i]; }

// Also defines name4(i, count): the quad that starts at index i, with zeros after the first `count` values.
#define VECTOR_INPUT(slot, name)                                                                                \
    INPUT(slot, float, name)                                                                                    \
    layout(binding = slot) restrict readonly buffer name##_quad_block { FOUR_FLOATS data[]; } name##_vectors;   \
    vec4 name##4(uint i, int count) {                                                                           \
        vec4 values = vec4(0);                                                                                  \
        if (ALIGNED) {                                                                                          \
            if (count > 0) values = to_floats(name##_vectors.data[p.base[slot] / 4 + i / 4]);                   \
        } else {                                                                                                \
            UNROLLED(j, 4) if (count > int(j)) values[j] = name(i + j);                                         \
        }                                                                                                       \
        return values;                                                                                          \
    }

layout(binding = 0) restrict buffer y_block { float data[]; } y_buffer;
#define Y(i) y_buffer.data[p.base[0] + (i)]

uint get_group_index() { return p.first_group + gl_WorkGroupID.x; }

uint get_thread_index() {
#ifndef PLAIN
    return gl_SubgroupID * SUBGROUP_SIZE + gl_SubgroupInvocationID;
#else
    return gl_LocalInvocationID.x;
#endif
}

// Removes the least significant digit from the mixed-radix `index`, and returns it.
uint pop_digit(inout uint index, uint radix) {
    uint digit = index % radix;
    index /= radix;
    return digit;
}

float accumulate_dot(float sum, vec4 a, vec4 b) {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}
