"""The unary element-wise ops, as GLSL expressions. The build and the lowering both read this table.

To add an op, append a line and run `python -m ttsconform.runners.vulkan.build`. An expression may use
the input `x`, the functions of shaders/functions.glsl, and the op's attributes, which are `p.first_attr`
and `p.second_attr` in the order of its schema.
"""

ACTIVATIONS = {
    "silu": "silu(x)",
    "gelu": "gelu(x)",
    "tanh": "hyperbolic_tangent(x)",
    "leaky_relu": "x < 0 ? x * p.first_attr : x",
    "clamp": "x < p.first_attr ? p.first_attr : x > p.second_attr ? p.second_attr : x",
    "scale": "x * p.first_attr",
    "snake": "x + gain(channel) * compute_sine_squared(x * frequency(channel))",
}

# The values of the shader constant ACTIVATION. Zero selects the identity.
ACTIVATION_CODES = {op: code for code, op in enumerate(ACTIVATIONS, start=1)}


def generate_activation_cases() -> str:
    """Generate the body of the macro ACTIVATION_CASES, which shaders/epilogue.glsl expands."""
    return " ".join(
        f"if (ACTIVATION == {ACTIVATION_CODES[op]}u) return {expression};"
        for op, expression in ACTIVATIONS.items()
    )
