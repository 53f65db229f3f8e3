// Loads weights of any type and converts them to f32 exactly. Reading 32-bit words needs no 16-bit feature.
const uint F32 = 0, F16 = 1, BF16 = 2;
CONSTANT(3, WEIGHT_TYPE);

layout(binding = 2) restrict readonly buffer weight_block { uint data[]; } weight_buffer;
layout(binding = 2) restrict readonly buffer weight_16_bit_block { TWO_WORDS data[]; } weight_16_bit;
layout(binding = 2) restrict readonly buffer weight_32_bit_block { FOUR_FLOATS data[]; } weight_32_bit;

vec2 unpack_weights(uint pair) {
    return WEIGHT_TYPE == F16 ? unpackHalf2x16(pair) : uintBitsToFloat(uvec2(pair << 16, pair & 0xffff0000u));
}

float load_weight(uint i) {
    i += p.base[2];
    if (WEIGHT_TYPE == F32) return uintBitsToFloat(weight_buffer.data[i]);
    return unpack_weights(weight_buffer.data[i / 2] >> i % 2 * 16).x;
}

// Loads the four weights that start at index 4 * quad.
vec4 load_weight_quad(uint quad) {
    quad += p.base[2] / 4;
    if (WEIGHT_TYPE == F32) return to_floats(weight_32_bit.data[quad]);
    uvec2 pairs = to_words(weight_16_bit.data[quad]);
    return vec4(unpack_weights(pairs.x), unpack_weights(pairs.y));
}
