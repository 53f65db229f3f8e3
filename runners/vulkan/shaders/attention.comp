#version 450
// Attention with online softmax. A cluster holds QUERY_COUNT queries of one KV head in registers, each lane
// a slice of the head, and processes KEY_BATCH_SIZE keys per iteration. The keys of the same queries are
// distributed over KEY_CLUSTER_COUNT clusters.
// If PARTIAL, a workgroup processes one split of the keys, and merge.comp does the final division.
#define PARAMETERS                                                                              \
    uint row_count, kv_head_count, heads_per_kv_head, split_count, keys_per_split, y_stride;    \
    int first_key, key_count, window;                                                           \
    float scale;
#include "common.glsl"

CONSTANT(10, HEAD_DIM);
CONSTANT(11, QUERY_COUNT);
CONSTANT(12, KEY_BATCH_SIZE);
CONSTANT(13, KEY_CLUSTER_COUNT);
FLAG(14, PARTIAL);
const uint SUM_COUNT = QUERY_COUNT * KEY_BATCH_SIZE;
#include "cluster.glsl"

VECTOR_INPUT(1, q)
VECTOR_INPUT(2, k)
VECTOR_INPUT(3, v)
INPUT(4, int, positions)

const uint QUAD_COUNT = CEIL_DIV(HEAD_DIM, 4 * CLUSTER_SIZE);  // of a head, in one lane
const uint QUERIES_PER_GROUP = CLUSTER_COUNT / KEY_CLUSTER_COUNT * QUERY_COUNT;
const float MIN_SCORE = -1e30;

vec4 query[QUERY_COUNT * QUAD_COUNT], weighted_sum[QUERY_COUNT * QUAD_COUNT];
float max_score[QUERY_COUNT], weight_total[QUERY_COUNT];
int position[QUERY_COUNT];
shared float cluster_max_scores[CLUSTER_COUNT], cluster_weight_totals[CLUSTER_COUNT];
shared vec4 cluster_weighted_sums[KEY_CLUSTER_COUNT > 1 ? THREAD_COUNT * QUAD_COUNT : 1];

uint get_feature_index(uint quad) { return (quad * CLUSTER_SIZE + get_lane_index()) * 4; }
int count_remaining_features(uint quad) {
    return HEAD_DIM % (4 * CLUSTER_SIZE) == 0 ? 4 : int(HEAD_DIM) - int(get_feature_index(quad));
}

// Accumulates one batch of keys, starting at `first` and ignoring those after `last`.
void accumulate_keys(int first, int last, uint kv_head) {
    uint start[KEY_BATCH_SIZE];
    clear_sums();
    UNROLLED(j, KEY_BATCH_SIZE) {
        start[j] = (min(first + int(j), last) * p.kv_head_count + kv_head) * HEAD_DIM;
        UNROLLED(c, QUAD_COUNT) {
            vec4 key = k4(start[j] + get_feature_index(c), count_remaining_features(c));
            UNROLLED(i, QUERY_COUNT) {
                sums[i * KEY_BATCH_SIZE + j] =
                    accumulate_dot(sums[i * KEY_BATCH_SIZE + j], query[i * QUAD_COUNT + c], key);
            }
        }
    }
    reduce_sums();
    bool is_used[KEY_BATCH_SIZE];
    UNROLLED(j, KEY_BATCH_SIZE) is_used[j] = false;
    UNROLLED(i, QUERY_COUNT) {
        bool visible[KEY_BATCH_SIZE];
        float new_max_score = max_score[i];
        UNROLLED(j, KEY_BATCH_SIZE) {
            visible[j] = first + int(j) <= last && uint(position[i] - first - int(j)) < uint(p.window);
            is_used[j] = is_used[j] || visible[j];
            new_max_score = visible[j] ? max(new_max_score, sums[i * KEY_BATCH_SIZE + j]) : new_max_score;
        }
        float rescale = new_max_score == max_score[i] ? 1 : exp((max_score[i] - new_max_score) * p.scale);
        max_score[i] = new_max_score;
        weight_total[i] *= rescale;
        UNROLLED(c, QUAD_COUNT) weighted_sum[i * QUAD_COUNT + c] *= rescale;
        UNROLLED(j, KEY_BATCH_SIZE) {
            sums[i * KEY_BATCH_SIZE + j] =
                mix(0, exp((sums[i * KEY_BATCH_SIZE + j] - new_max_score) * p.scale), visible[j]);
            weight_total[i] += sums[i * KEY_BATCH_SIZE + j];
        }
    }
    UNROLLED(j, KEY_BATCH_SIZE) UNROLLED(c, QUAD_COUNT) {
        // A cache row that is masked for every query may hold NaN, which a zero weight would not remove.
        vec4 value = mix(vec4(0), v4(start[j] + get_feature_index(c), count_remaining_features(c)),
            bvec4(is_used[j]));
        UNROLLED(i, QUERY_COUNT) weighted_sum[i * QUAD_COUNT + c] += sums[i * KEY_BATCH_SIZE + j] * value;
    }
}

// Merges the key clusters' results for query i. Quad c of the result is in key cluster c % KEY_CLUSTER_COUNT.
void merge_key_clusters(uint i) {
    uint cluster = get_cluster_index();
    uint first_cluster = cluster - cluster % KEY_CLUSTER_COUNT;
    if (get_lane_index() == 0) cluster_max_scores[cluster] = max_score[i];
    barrier();
    float new_max_score = MIN_SCORE;
    for (uint t = 0; t < KEY_CLUSTER_COUNT; t++) {
        new_max_score = max(new_max_score, cluster_max_scores[first_cluster + t]);
    }
    float rescale = exp((max_score[i] - new_max_score) * p.scale);
    if (get_lane_index() == 0) cluster_weight_totals[cluster] = weight_total[i] * rescale;
    UNROLLED(c, QUAD_COUNT) {
        cluster_weighted_sums[c * THREAD_COUNT + get_thread_index()] = weighted_sum[i * QUAD_COUNT + c] * rescale;
    }
    barrier();
    max_score[i] = new_max_score;
    weight_total[i] = 0;
    for (uint t = 0; t < KEY_CLUSTER_COUNT; t++) weight_total[i] += cluster_weight_totals[first_cluster + t];
    UNROLLED(c, QUAD_COUNT) if (c % KEY_CLUSTER_COUNT == cluster % KEY_CLUSTER_COUNT) {
        vec4 sum = vec4(0);
        for (uint t = 0; t < KEY_CLUSTER_COUNT; t++) {
            sum += cluster_weighted_sums[c * THREAD_COUNT + (first_cluster + t) * CLUSTER_SIZE + get_lane_index()];
        }
        weighted_sum[i * QUAD_COUNT + c] = sum;
    }
}

void main() {
    // The queries of a KV head are numbered row by row. The last rows attend to the most keys, so they start first.
    uint query_count = p.row_count * p.heads_per_kv_head;
    uint head_count = p.kv_head_count * p.heads_per_kv_head;
    uint index = get_group_index();
    uint kv_head = pop_digit(index, p.kv_head_count);
    uint split = pop_digit(index, p.split_count);
    uint group_first = (CEIL_DIV(query_count, QUERIES_PER_GROUP) - 1 - index) * QUERIES_PER_GROUP;
    uint cluster_first = group_first + get_cluster_index() / KEY_CLUSTER_COUNT * QUERY_COUNT;
    uint key_cluster = get_cluster_index() % KEY_CLUSTER_COUNT;

    UNROLLED(i, QUERY_COUNT) {
        uint query_index = min(cluster_first + i, query_count - 1);
        uint row = query_index / p.heads_per_kv_head;
        uint start = (row * head_count + kv_head * p.heads_per_kv_head + query_index % p.heads_per_kv_head) *
            HEAD_DIM;
        position[i] = positions(row) - p.first_key;
        max_score[i] = MIN_SCORE;
        weight_total[i] = 0;
        UNROLLED(c, QUAD_COUNT) {
            query[i * QUAD_COUNT + c] = q4(start + get_feature_index(c), count_remaining_features(c));
            weighted_sum[i * QUAD_COUNT + c] = vec4(0);
        }
    }
    int min_position = p.key_count;
    int max_position = -1;
    for (uint row = group_first / p.heads_per_kv_head; row *
        p.heads_per_kv_head < min(group_first + QUERIES_PER_GROUP, query_count); row++) {
        min_position = min(min_position, positions(row) - p.first_key);
        max_position = max(max_position, positions(row) - p.first_key);
    }
    int first = max(min_position - p.window + 1, int(split * p.keys_per_split));
    int last = min(max_position, min(int((split + 1) * p.keys_per_split), p.key_count) - 1);
    for (int key = first; key <= last; key += int(KEY_CLUSTER_COUNT * KEY_BATCH_SIZE)) {
        accumulate_keys(key + int(key_cluster * KEY_BATCH_SIZE), last, kv_head);
    }

    UNROLLED(i, QUERY_COUNT) {
        if (KEY_CLUSTER_COUNT > 1) merge_key_clusters(i);
        uint query_index = cluster_first + i;
        uint head = split * head_count + kv_head * p.heads_per_kv_head + query_index % p.heads_per_kv_head;
        uint start = query_index / p.heads_per_kv_head * p.y_stride + head * (PARTIAL ? HEAD_DIM + 2 : HEAD_DIM);
        UNROLLED(c, QUAD_COUNT) if (query_index < query_count && c % KEY_CLUSTER_COUNT == key_cluster) {
            vec4 values = PARTIAL ? weighted_sum[i * QUAD_COUNT + c] :
                weighted_sum[i * QUAD_COUNT + c] / weight_total[i];
            UNROLLED(j, 4) if (count_remaining_features(c) > int(j)) Y(start + get_feature_index(c) + j) = values[j];
        }
        if (PARTIAL && query_index < query_count && key_cluster == 0 && get_lane_index() == 0) {
            Y(start + HEAD_DIM) = max_score[i];
            Y(start + HEAD_DIM + 1) = weight_total[i];
        }
    }
}
