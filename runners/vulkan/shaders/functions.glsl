// Functions accurate to a few f32 roundings. Vulkan allows its sin and cos an error of 2^-11.

// Returns `angle` minus its nearest multiple of pi/2. The first two parts of pi/2 have few significant bits,
// so that their products are exact with or without a fused multiply-add.
float reduce_angle(float angle, out int quadrant) {
    precise float multiple = roundEven(angle * 0.636619772);
    precise float remainder = fma(multiple, -1.5703125, angle);
    remainder = fma(multiple, -4.837512969970703e-4, remainder);
    remainder = fma(multiple, -7.549789954891882e-8, remainder);
    quadrant = int(multiple);
    return clamp(remainder, -1.0, 1.0);  // only clamps angles that are too large to have a phase
}

float compute_reduced_sine(float r) {
    float s = r * r;
    return r + r * s * (-1.0 / 6 + s * (1.0 / 120 + s * (-1.0 / 5040 + s * (1.0 / 362880))));
}

vec2 compute_cosine_and_sine(float angle) {
    int quadrant;
    float r = reduce_angle(angle, quadrant);
    float s = r * r;
    float cosine = 1 + s * (-0.5 + s * (1.0 / 24 + s * (-1.0 / 720 + s * (1.0 / 40320 - s * (1.0 / 3628800)))));
    vec2 rotated = (quadrant & 1) == 0 ? vec2(cosine, compute_reduced_sine(r)) :
        vec2(-compute_reduced_sine(r), cosine);
    return (quadrant & 2) == 0 ? rotated : -rotated;
}

float compute_sine_squared(float angle) {
    int quadrant;
    float sine = compute_reduced_sine(reduce_angle(angle, quadrant));
    return (quadrant & 1) == 0 ? sine * sine : 1 - sine * sine;
}

float silu(float x) { return x < -80 ? 0 : x / (1 + exp(-x)); }

// erfc by formula 7.1.26 of Abramowitz and Stegun.
float gelu(float x) {
    float z = min(abs(x) * 0.707106781, 12);
    float t = 1 / (1 + 0.3275911 * z);
    float series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    float tail_probability = 0.5 * t * series * exp(-z * z);
    return x * (x < 0 ? tail_probability : 1 - tail_probability);
}

// Near zero the series keeps the relative precision that quiet audio needs.
float hyperbolic_tangent(float x) {
    float s = x * x;
    float near_zero = x + x * s * (-1.0 / 3 + s * (2.0 / 15 + s * (-17.0 / 315 + s * (62.0 / 2835))));
    return abs(x) < 0.25 ? near_zero : 1 - 2 / (exp(2 * clamp(x, -20, 20)) + 1);
}
