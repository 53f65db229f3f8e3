#version 450
// The matrix product on cooperative matrices. Activations are rounded to the weights' 16-bit type; sums are f32.
#pragma use_vulkan_memory_model
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#ifdef BFLOAT16
#extension GL_EXT_bfloat16 : require
#define OPERAND bfloat16_t
#else
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#define OPERAND float16_t
#endif
#include "matmul.glsl"

CONSTANT(15, REGISTER_OUTPUTS);  // of a subgroup
CONSTANT(16, REGISTER_COLUMNS);
CONSTANT(17, M);  // the device's matrices are M by K, and K by N
CONSTANT(18, N);
CONSTANT(19, K);
const uint MATRIX_ROWS = REGISTER_OUTPUTS / M;
const uint MATRIX_COLUMNS = REGISTER_COLUMNS / N;
const uint OCTET_COUNT = BLOCK_SIZE / 8;
const uint PITCH = OCTET_COUNT + 1;  // the padding avoids bank conflicts
const uint WEIGHT_LOAD_COUNT = CEIL_DIV(TILE_OUTPUTS * OCTET_COUNT, THREAD_COUNT);
const uint COLUMN_LOAD_COUNT = CEIL_DIV(TILE_COLUMNS * OCTET_COUNT, THREAD_COUNT);

#define MATRIX(type, rows, columns, use) coopmat<type, gl_ScopeSubgroup, rows, columns, gl_MatrixUse##use>
const int ROW_MAJOR = gl_CooperativeMatrixLayoutRowMajor;
const int COLUMN_MAJOR = gl_CooperativeMatrixLayoutColumnMajor;

layout(binding = 2) restrict readonly buffer weight_octets { uvec4 data[]; } weight_raw;
shared uvec4 staged_weights[TILE_OUTPUTS * PITCH], staged_columns[TILE_COLUMNS * PITCH];
shared float staged_results[THREAD_COUNT / SUBGROUP_SIZE * M * N];
uvec4 fetched_weights[WEIGHT_LOAD_COUNT];
vec4 fetched_columns[2 * COLUMN_LOAD_COUNT];

uvec2 pack_operands(vec4 values) {
#ifdef BFLOAT16
    uvec4 bits = floatBitsToUint(values);
    bits = mix(bits + 0x7fff + (bits >> 16 & 1), uvec4(0x7fc00000), isnan(values));  // to nearest, ties to even
    return bits.xz >> 16 | bits.yw & 0xffff0000u;
#else
    return uvec2(packHalf2x16(values.xy), packHalf2x16(values.zw));
#endif
}

// If there are more threads than loads, the surplus threads repeat the last load.
uvec2 clamp_load_index(uvec2 index, uint rows) {
    return rows * OCTET_COUNT % THREAD_COUNT == 0 ? index : min(index, uvec2(rows, OCTET_COUNT) - 1);
}

void fetch_slice() {
    UNROLLED(i, WEIGHT_LOAD_COUNT) {
        uvec2 index = clamp_load_index(get_weight_load_index(i, OCTET_COUNT), TILE_OUTPUTS);
        fetched_weights[i] = weight_raw.data[p.base[2] / 8 + get_weight_offset(index.x) / 2 + index.y];
    }
    UNROLLED(i, COLUMN_LOAD_COUNT) UNROLLED(j, 2) {
        uvec2 index = clamp_load_index(get_column_load_index(i, OCTET_COUNT), TILE_COLUMNS);
        fetched_columns[2 * i + j] = load_activations(index.x, 2 * index.y + j);
    }
}

void stage_slice() {
    UNROLLED(i, WEIGHT_LOAD_COUNT) {
        uvec2 index = clamp_load_index(get_weight_load_index(i, OCTET_COUNT), TILE_OUTPUTS);
        staged_weights[index.x * PITCH + index.y] = fetched_weights[i];
    }
    UNROLLED(i, COLUMN_LOAD_COUNT) {
        uvec2 index = clamp_load_index(get_column_load_index(i, OCTET_COUNT), TILE_COLUMNS);
        staged_columns[index.x * PITCH + index.y] =
            uvec4(pack_operands(fetched_columns[2 * i]), pack_operands(fetched_columns[2 * i + 1]));
    }
}

// A matrix's layout in registers is opaque, so it is copied through shared memory before the epilogue.
void store_matrix(MATRIX(float, M, N, Accumulator) result, uint output_index, uint column) {
    const uint STORE_STRIDE = IS_CONVOLUTION ? N : M;
    const uint VALUES_PER_THREAD = M * N / SUBGROUP_SIZE;
    uint offset = gl_SubgroupID * M * N;
    if (IS_CONVOLUTION) coopMatStore(result, staged_results, offset, STORE_STRIDE, ROW_MAJOR);
    else coopMatStore(result, staged_results, offset, STORE_STRIDE, COLUMN_MAJOR);
    subgroupBarrier();
    UNROLLED(quad, CEIL_DIV(VALUES_PER_THREAD, 4)) {
        uvec4 index = min(quad * 4 + uvec4(0, 1, 2, 3), VALUES_PER_THREAD - 1) * SUBGROUP_SIZE +
            gl_SubgroupInvocationID;
        vec4 values = vec4(staged_results[offset + index.x], staged_results[offset + index.y],
            staged_results[offset + index.z], staged_results[offset + index.w]);
        store_quad(values, output_index + (IS_CONVOLUTION ? index / STORE_STRIDE : index % STORE_STRIDE), column +
            (IS_CONVOLUTION ? index % STORE_STRIDE : index / STORE_STRIDE), VALUES_PER_THREAD - quad * 4);
    }
    subgroupBarrier();
}

void main() {
    locate_tile();
    uint subgroup_output = gl_SubgroupID % (TILE_OUTPUTS / REGISTER_OUTPUTS) * REGISTER_OUTPUTS;
    uint subgroup_column = gl_SubgroupID / (TILE_OUTPUTS / REGISTER_OUTPUTS) * REGISTER_COLUMNS;
    MATRIX(float, M, N, Accumulator) results[MATRIX_ROWS * MATRIX_COLUMNS];
    UNROLLED(i, MATRIX_ROWS * MATRIX_COLUMNS) results[i] = MATRIX(float, M, N, Accumulator)(0);
    fetch_slice();
    while (slice < end_slice) {
        stage_slice();
        barrier();
        advance_slice();
        if (slice < end_slice) fetch_slice();
        UNROLLED(k, BLOCK_SIZE / K) {
            MATRIX(OPERAND, K, N, B) columns[MATRIX_COLUMNS];
            UNROLLED(j, MATRIX_COLUMNS) {
                coopMatLoad(columns[j], staged_columns, (subgroup_column + j * N) * PITCH + k * K / 8, PITCH,
                    COLUMN_MAJOR);
            }
            UNROLLED(i, MATRIX_ROWS) {
                MATRIX(OPERAND, M, K, A) weights;
                coopMatLoad(weights, staged_weights, (subgroup_output + i * M) * PITCH + k * K / 8, PITCH, ROW_MAJOR);
                UNROLLED(j, MATRIX_COLUMNS) {
                    results[i * MATRIX_COLUMNS + j] =
                        coopMatMulAdd(weights, columns[j], results[i * MATRIX_COLUMNS + j]);
                }
            }
        }
        barrier();
    }
    [[dont_unroll]] for (uint i = 0; i < MATRIX_ROWS; i++) {  // as in register_tile.glsl
        UNROLLED(j, MATRIX_COLUMNS) store_matrix(results[j], subgroup_output + i * M, subgroup_column + j * N);
        UNROLLED(j, (MATRIX_ROWS - 1) * MATRIX_COLUMNS) results[j] = results[j + MATRIX_COLUMNS];
    }
}
