// The epilogue: the element-wise ops, in the fixed order in which a kernel applies them to a value that
// it stores. PARAMETERS must include `float first_attr, second_attr`.
#include "functions.glsl"

const uint ABSENT = 0, PER_CHANNEL = 1, PER_ELEMENT = 2;

FLAG(4, ACCUMULATE);  // y holds the earlier part of the sum
CONSTANT(5, BIAS);
CONSTANT(6, ACTIVATION);
CONSTANT(7, FACTOR);
CONSTANT(8, ADDEND);

INPUT(3, float, bias)
INPUT(4, float, factor)
INPUT(5, float, addend)
INPUT(4, float, frequency)  // the snake activation is never combined with a factor
INPUT(6, float, gain)

float apply_activation(float x, uint channel) {
    ACTIVATION_CASES  // build.py generates this macro from activations.py
    return x;
}

float load_addend(uint element, uint channel) { return addend(ADDEND == PER_CHANNEL ? channel : element); }

float apply_epilogue_without_addend(float value, uint element, uint channel) {
    if (ACCUMULATE) value += Y(element);
    if (BIAS != ABSENT) value += bias(channel);
    value = apply_activation(value, channel);
    if (FACTOR != ABSENT) value *= factor(FACTOR == PER_CHANNEL ? channel : element);
    return value;
}

float apply_epilogue(float value, uint element, uint channel) {
    value = apply_epilogue_without_addend(value, element, channel);
    return ADDEND == ABSENT ? value : value + load_addend(element, channel);
}
