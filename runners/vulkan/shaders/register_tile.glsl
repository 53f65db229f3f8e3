// A thread's part of a tile, in registers. Its outputs and columns are interleaved with those of the other
// threads, so that adjacent threads store adjacent values.
CONSTANT(15, REGISTER_OUTPUTS);
CONSTANT(16, REGISTER_COLUMNS);
const uint OUTPUT_THREADS = TILE_OUTPUTS / REGISTER_OUTPUTS;
const uint COLUMN_THREADS = TILE_COLUMNS / REGISTER_COLUMNS;

float results[REGISTER_OUTPUTS * REGISTER_COLUMNS];
vec4 register_activations[REGISTER_COLUMNS];

uint get_register_output(uint i) {
    return i * OUTPUT_THREADS + (IS_CONVOLUTION ? get_thread_index() / COLUMN_THREADS :
        get_thread_index()) % OUTPUT_THREADS;
}

uint get_register_column(uint j) {
    return j * COLUMN_THREADS + (IS_CONVOLUTION ? get_thread_index() :
        get_thread_index() / OUTPUT_THREADS) % COLUMN_THREADS;
}

void clear_results() { UNROLLED(i, REGISTER_OUTPUTS * REGISTER_COLUMNS) results[i] = 0; }

void accumulate_products(uint i, vec4 weights) {
    UNROLLED(c, 4) UNROLLED(j, REGISTER_COLUMNS) {
        results[i * REGISTER_COLUMNS + j] =
            fma(weights[c], register_activations[j][c], results[i * REGISTER_COLUMNS + j]);
    }
}

// Registers cannot be indexed dynamically, so each iteration stores the first row and shifts the others up.
// Unrolling this loop instead would make the epilogue dominate the code size and the compilation time.
void store_results() {
    [[dont_unroll]] for (uint i = 0; i < REGISTER_OUTPUTS; i++) {
        UNROLLED(quad, CEIL_DIV(REGISTER_COLUMNS, 4)) {
            vec4 values;
            uvec4 columns;
            UNROLLED(c, 4) {
                uint j = min(quad * 4 + c, REGISTER_COLUMNS - 1);
                values[c] = results[j];
                columns[c] = get_register_column(j);
            }
            store_quad(values, uvec4(get_register_output(i)), columns, REGISTER_COLUMNS - quad * 4);
        }
        UNROLLED(j, (REGISTER_OUTPUTS - 1) * REGISTER_COLUMNS) results[j] = results[j + REGISTER_COLUMNS];
    }
}
