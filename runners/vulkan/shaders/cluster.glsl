// Reductions over a cluster: CLUSTER_SIZE adjacent threads (lanes), a power of two.
// A kernel defines SUM_COUNT before it includes this file.
CONSTANT(9, CLUSTER_SIZE);
const uint CLUSTER_COUNT = THREAD_COUNT / CLUSTER_SIZE;
// A part is the lanes within one subgroup.
const uint LANES_PER_PART = CLUSTER_SIZE < SUBGROUP_SIZE ? CLUSTER_SIZE : SUBGROUP_SIZE;
const uint PART_COUNT = CLUSTER_SIZE / LANES_PER_PART;

float sums[SUM_COUNT];
shared float partial_sums[PART_COUNT > 1 ? SUM_COUNT * CLUSTER_COUNT * PART_COUNT : 1];

uint get_lane_index() { return get_thread_index() % CLUSTER_SIZE; }
uint get_cluster_index() { return get_thread_index() / CLUSTER_SIZE; }

void clear_sums() { UNROLLED(i, SUM_COUNT) sums[i] = 0; }

uint get_part_index(uint sum, uint part) { return (get_cluster_index() * SUM_COUNT + sum) * PART_COUNT + part; }

// If a cluster is wider than a subgroup, every thread of the workgroup must call this.
void reduce_partial_sums() {
#ifndef PLAIN
    UNROLLED(bit, 7) {
        if (1u << bit < LANES_PER_PART) UNROLLED(i, SUM_COUNT) sums[i] += subgroupShuffleXor(sums[i], 1u << bit);
    }
#endif
    if (PART_COUNT == 1) return;
    if (get_lane_index() % LANES_PER_PART == 0) {
        UNROLLED(i, SUM_COUNT) partial_sums[get_part_index(i, get_lane_index() / LANES_PER_PART)] = sums[i];
    }
    barrier();
}

// Returns one of the cluster's totals. Call reduce_partial_sums() first.
float get_cluster_total(uint sum) {
    float total = 0;
    if (PART_COUNT > 1) {
        UNROLLED(part, PART_COUNT) total += partial_sums[get_part_index(sum, part)];
    } else {
        UNROLLED(i, SUM_COUNT) total = i == sum ? sums[i] : total;
    }
    return total;
}

// Replaces each element of `sums` with the cluster's total.
void reduce_sums() {
    reduce_partial_sums();
    if (PART_COUNT == 1) return;
    UNROLLED(i, SUM_COUNT) sums[i] = get_cluster_total(i);
    barrier();
}
