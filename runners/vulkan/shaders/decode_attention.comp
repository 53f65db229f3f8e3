#version 450
// The whole attention of one new row: the norm and RoPE of its query and key, both KV writes, and the softmax.
// A workgroup processes one query head; a cluster processes KEY_BATCH_SIZE cached keys per iteration, each
// lane a slice of the head. Memory latency dominates, so the first keys are fetched before the position is known.
#define PARAMETERS uint kv_head_count, heads_per_kv_head, key_count, keys_per_split; float scale, eps;
#include "common.glsl"
#include "functions.glsl"

CONSTANT(10, HEAD_DIM);
CONSTANT(11, KEY_BATCH_SIZE);
FLAG(12, PARTIAL);  // as in attention.comp
const uint SUM_COUNT = KEY_BATCH_SIZE > 2 ? KEY_BATCH_SIZE : 2;  // the norms need two
#include "cluster.glsl"

INPUT(1, float, q)
INPUT(2, float, new_k)
INPUT(3, float, new_v)
INPUT(4, uint, positions)
INPUT(5, float, gains)  // of the query, of the key, and then RoPE's frequencies
layout(binding = 6) buffer k_cache_block { vec4 data[]; } k_cache_buffer;
layout(binding = 7) buffer v_cache_block { vec4 data[]; } v_cache_buffer;

const uint HALF_HEAD_DIM = HEAD_DIM / 2;
const uint QUAD_COUNT = HEAD_DIM / 4 / CLUSTER_SIZE;
const float MIN_SCORE = -1e30;

uint head, kv_head, position;
vec4 keys[KEY_BATCH_SIZE * QUAD_COUNT], values[KEY_BATCH_SIZE * QUAD_COUNT];
shared float rotated[2 * HEAD_DIM];  // the query, then the new key
shared float cluster_max_scores[CLUSTER_COUNT], cluster_weight_totals[CLUSTER_COUNT],
    cluster_weighted_sums[CLUSTER_COUNT * HEAD_DIM];

uint get_feature_index(uint quad) { return (quad * CLUSTER_SIZE + get_lane_index()) * 4; }
uint get_cache_index(uint slot, uint row, uint quad) {
    return (p.base[slot] + (row * p.kv_head_count + kv_head) * HEAD_DIM + get_feature_index(quad)) / 4;
}
vec4 load_rotated_quad(uint i) { return vec4(rotated[i], rotated[i + 1], rotated[i + 2], rotated[i + 3]); }

// Rows at or after `position` may be uninitialized or partly written. Their values are never used.
void fetch_keys(uint first) {
    UNROLLED(j, KEY_BATCH_SIZE) UNROLLED(c, QUAD_COUNT) {
        uint row = min(first + j, p.key_count - 1);
        keys[j * QUAD_COUNT + c] = k_cache_buffer.data[get_cache_index(6, row, c)];
        values[j * QUAD_COUNT + c] = v_cache_buffer.data[get_cache_index(7, row, c)];
    }
}

// Component x belongs to the query, and y to the key. A thread rotates one pair of each.
void rotate_query_and_key() {
    uint i = get_thread_index();
    vec2 squares = vec2(0);
    UNROLLED(j, HEAD_DIM / CLUSTER_SIZE) {
        vec2 raw = vec2(q(head * HEAD_DIM + j * CLUSTER_SIZE + get_lane_index()),
            new_k(kv_head * HEAD_DIM + j * CLUSTER_SIZE + get_lane_index()));
        squares += raw * raw;
    }
    vec2 first = vec2(q(head * HEAD_DIM + i), new_k(kv_head * HEAD_DIM + i)) * vec2(gains(i), gains(HEAD_DIM + i));
    vec2 second = vec2(q(head * HEAD_DIM + HALF_HEAD_DIM + i), new_k(kv_head * HEAD_DIM + HALF_HEAD_DIM + i)) *
        vec2(gains(HALF_HEAD_DIM + i), gains(HEAD_DIM + HALF_HEAD_DIM + i));
    vec2 rotation = compute_cosine_and_sine(position * gains(2 * HEAD_DIM + i));
    clear_sums();
    UNROLLED(j, 2) sums[j] = squares[j];
    reduce_sums();
    UNROLLED(j, 2) {
        float scale = inversesqrt(sums[j] / HEAD_DIM + p.eps);
        rotated[j * HEAD_DIM + i] = (first[j] * rotation.x - second[j] * rotation.y) * scale;
        rotated[j * HEAD_DIM + HALF_HEAD_DIM + i] = (second[j] * rotation.x + first[j] * rotation.y) * scale;
    }
}

void main() {
    uint split = get_group_index();
    uint head_count = p.kv_head_count * p.heads_per_kv_head;
    head = pop_digit(split, head_count);
    kv_head = head / p.heads_per_kv_head;
    position = positions(0);
    uint first = split * p.keys_per_split + get_cluster_index() * KEY_BATCH_SIZE;
    uint end = min((split + 1) * p.keys_per_split, p.key_count);
    vec4 query[QUAD_COUNT], weighted_sum[QUAD_COUNT];
    UNROLLED(c, QUAD_COUNT) UNROLLED(j, 4) weighted_sum[c][j] = new_v(kv_head * HEAD_DIM + get_feature_index(c) + j);
    fetch_keys(first);
    if (get_thread_index() < HALF_HEAD_DIM) rotate_query_and_key();
    barrier();

    // The first cluster of the split that contains `position` starts from the new row, and writes it to the caches.
    bool has_new_row = get_cluster_index() == 0 && position >= first && position < end;
    float max_score = MIN_SCORE;
    float weight_total = 0;
    clear_sums();
    UNROLLED(c, QUAD_COUNT) {
        query[c] = load_rotated_quad(get_feature_index(c));
        if (!has_new_row) weighted_sum[c] = vec4(0);
    }
    if (has_new_row) {
        UNROLLED(c, QUAD_COUNT) {
            vec4 key = load_rotated_quad(HEAD_DIM + get_feature_index(c));
            sums[0] = accumulate_dot(sums[0], query[c], key);
            if (head % p.heads_per_kv_head == 0) k_cache_buffer.data[get_cache_index(6, position, c)] = key;
            if (head % p.heads_per_kv_head == 0) {
                v_cache_buffer.data[get_cache_index(7, position, c)] = weighted_sum[c];
            }
        }
        reduce_sums();
        max_score = sums[0];
        weight_total = 1;
    }
    end = min(end, position);
    while (first < end) {
        clear_sums();
        UNROLLED(j, KEY_BATCH_SIZE) {
            UNROLLED(c, QUAD_COUNT) sums[j] = accumulate_dot(sums[j], query[c], keys[j * QUAD_COUNT + c]);
        }
        reduce_sums();
        float new_max_score = max_score;
        UNROLLED(j, KEY_BATCH_SIZE) new_max_score = first + j < end ? max(new_max_score, sums[j]) : new_max_score;
        float rescale = exp((max_score - new_max_score) * p.scale);
        max_score = new_max_score;
        weight_total *= rescale;
        UNROLLED(c, QUAD_COUNT) weighted_sum[c] *= rescale;
        UNROLLED(j, KEY_BATCH_SIZE) if (first + j < end) {
            float key_weight = exp((sums[j] - max_score) * p.scale);
            weight_total += key_weight;
            UNROLLED(c, QUAD_COUNT) weighted_sum[c] += key_weight * values[j * QUAD_COUNT + c];
        }
        first += CLUSTER_COUNT * KEY_BATCH_SIZE;
        if (first < end) fetch_keys(first);
    }

    if (get_lane_index() == 0) cluster_max_scores[get_cluster_index()] = max_score;
    barrier();
    float new_max_score = MIN_SCORE;
    UNROLLED(t, CLUSTER_COUNT) new_max_score = max(new_max_score, cluster_max_scores[t]);
    float rescale = exp((max_score - new_max_score) * p.scale);
    if (get_lane_index() == 0) cluster_weight_totals[get_cluster_index()] = weight_total * rescale;
    UNROLLED(c, QUAD_COUNT) {
        UNROLLED(j, 4) cluster_weighted_sums[get_cluster_index() * HEAD_DIM + get_feature_index(c) + j] =
            weighted_sum[c][j] * rescale;
    }
    barrier();
    uint i = get_thread_index();
    uint start = (split * head_count + head) * (PARTIAL ? HEAD_DIM + 2 : HEAD_DIM);
    if (i >= HEAD_DIM) return;
    vec2 merged = vec2(0);
    UNROLLED(t, CLUSTER_COUNT) merged += vec2(cluster_weighted_sums[t * HEAD_DIM + i], cluster_weight_totals[t]);
    Y(start + i) = PARTIAL ? merged.x : merged.x / merged.y;
    if (PARTIAL && i < 2) Y(start + HEAD_DIM + i) = i == 0 ? new_max_score : merged.y;
}
