"""Select the shader and the tile sizes of a matrix product, from its geometry and the device's traits."""

from typing import NamedTuple

from ttsconform.runners.vulkan.arithmetic import ceil_div, round_up_to_power_of_two
from ttsconform.runners.vulkan.lowering.geometry import MatmulGeometry
from ttsconform.runners.vulkan.traits import VulkanTraits


class Tiling(NamedTuple):
    """A matrix product shader with its tile sizes."""

    shader_name: str
    output_count: int  # per workgroup
    column_count: int  # per workgroup
    block_size: int  # input channels in one slice of the sum
    constants: dict[str, int]
    split_count: int = 1  # workgroups among which each sum is split
    variant: str = ""  # the operand type of cooperative matrices

    def count_tiles(self, output_count: int, column_count: int) -> int:
        """Count the tiles that cover a result of this size."""
        return ceil_div(output_count, self.output_count) * ceil_div(column_count, self.column_count)

    def get_size_constants(self, input_count: int, column_count: int) -> dict[str, int]:
        """Return the constants that let matvec.comp omit bounds checks at these sizes."""
        if self.shader_name != "matvec":
            return {}
        inputs_per_iteration = 4 * self.constants["CLUSTER_SIZE"] * self.constants["PREFETCH_DEPTH"]
        return {
            "FULL_ITERATIONS": input_count % inputs_per_iteration == 0,
            "SINGLE_ROW_BLOCK": column_count <= self.column_count,
        }


class TileShape(NamedTuple):
    """A workgroup's tile, and the part of it in the registers of one thread (cooperative: one subgroup)."""

    output_count: int
    column_count: int
    register_outputs: int
    register_columns: int
    block_size: int
    throughput: float = 1.0  # relative to the fastest f32 tile


F32_TILES = (
    TileShape(128, 128, 8, 8, block_size=16, throughput=1.0),
    TileShape(96, 128, 12, 8, block_size=16, throughput=1.0),
    TileShape(64, 128, 8, 8, block_size=16, throughput=0.95),
    TileShape(128, 64, 8, 8, block_size=16, throughput=0.95),
    TileShape(64, 64, 8, 4, block_size=16, throughput=0.8),
    TileShape(32, 128, 4, 8, block_size=16, throughput=0.7),
    TileShape(128, 32, 8, 4, block_size=16, throughput=0.7),
)
COOPERATIVE_TILES = (
    TileShape(128, 128, 64, 64, block_size=32, throughput=8.7),
    TileShape(96, 128, 48, 32, block_size=64, throughput=7.7),
    TileShape(128, 64, 32, 32, block_size=64, throughput=6.5),
    TileShape(64, 64, 32, 32, block_size=64, throughput=4.9),
    TileShape(96, 64, 48, 32, block_size=32, throughput=4.5),
    TileShape(64, 64, 32, 32, block_size=32, throughput=3.8),
    TileShape(32, 128, 32, 32, block_size=32, throughput=3.0),
)
_SPLIT_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_COOPERATIVE_VARIANTS = {"f16": "float16", "bf16": "bfloat16"}


def uses_matvec(geometry: MatmulGeometry, traits: VulkanTraits) -> bool:
    """Return whether matvec.comp computes the product."""
    max_row_count = 2 if traits.is_software else 24
    return not geometry.is_convolution and geometry.column_count <= max_row_count


def uses_cooperative_matrices(geometry: MatmulGeometry, traits: VulkanTraits) -> bool:
    """Return whether cooperative.comp computes the product."""
    if uses_matvec(geometry, traits) or _prefers_direct(geometry, traits):
        return False
    return geometry.weight_type in traits.matrix_shapes


def choose_tiling(geometry: MatmulGeometry, traits: VulkanTraits) -> Tiling:
    """Return the tiling that is estimated to be fastest, among those within the device's limits."""
    if uses_matvec(geometry, traits):
        return _choose_matvec_tiling(geometry, traits)
    if _prefers_direct(geometry, traits):
        return _choose_direct_tiling(geometry, traits)
    if uses_cooperative_matrices(geometry, traits):
        options = _list_cooperative_options(geometry.weight_type, traits)
    else:
        options = _list_f32_options(traits)
    sum_length = geometry.input_count * geometry.tap_count
    candidates = [
        (tiling._replace(split_count=split_count), throughput)
        for tiling, throughput in options
        for split_count in _SPLIT_COUNTS
        if split_count == 1 or split_count * 4 * tiling.block_size <= sum_length
    ]
    fastest, _ = min(candidates, key=lambda candidate: _estimate_cycles(geometry, traits, *candidate))
    return fastest


def _prefers_direct(geometry: MatmulGeometry, traits: VulkanTraits) -> bool:
    return traits.is_software or geometry.output_count < 16 or geometry.input_count < 8


def _create_register_tiling(shader_name: str, tile: TileShape, **constants: int) -> Tiling:
    output_threads = tile.output_count // tile.register_outputs
    column_threads = tile.column_count // tile.register_columns
    tile_constants = {
        "THREAD_COUNT": output_threads * column_threads,
        "REGISTER_OUTPUTS": tile.register_outputs,
        "REGISTER_COLUMNS": tile.register_columns,
    }
    return Tiling(
        shader_name, tile.output_count, tile.column_count, tile.block_size, tile_constants | constants
    )


def _fits_device(tiling: Tiling, shared_memory_bytes: int, traits: VulkanTraits) -> bool:
    return (
        tiling.constants["THREAD_COUNT"] <= traits.max_thread_count
        and shared_memory_bytes <= traits.shared_memory_bytes
    )


def _list_f32_options(traits: VulkanTraits) -> list[tuple[Tiling, float]]:
    options = []
    for tile in F32_TILES:
        tiling = _create_register_tiling("tiled", tile)
        shared_memory_bytes = (tile.output_count + tile.column_count + 4) * 4 * tile.block_size
        if _fits_device(tiling, shared_memory_bytes, traits):
            options.append((tiling, tile.throughput))
    return options


def _list_cooperative_options(weight_type: str, traits: VulkanTraits) -> list[tuple[Tiling, float]]:
    m, n, k = traits.matrix_shapes[weight_type]
    options = []
    for tile in COOPERATIVE_TILES:
        tiling = _create_register_tiling("cooperative", tile, M=m, N=n, K=k)
        tiling.constants["THREAD_COUNT"] *= traits.subgroup_size  # a register tile belongs to a subgroup
        shared_memory_bytes = (tile.output_count + tile.column_count) * (2 * tile.block_size + 16) + 8192
        if _fits_device(tiling, shared_memory_bytes, traits):
            options.append((tiling._replace(variant=_COOPERATIVE_VARIANTS[weight_type]), tile.throughput))
    return options


def _choose_matvec_tiling(geometry: MatmulGeometry, traits: VulkanTraits) -> Tiling:
    row_block_count = ceil_div(geometry.column_count, 8)
    row_count = ceil_div(geometry.column_count, row_block_count)

    def create_tiling(thread_count: int, cluster_size: int, output_count: int, prefetch_depth: int) -> Tiling:
        constants = {
            "THREAD_COUNT": thread_count,
            "CLUSTER_SIZE": cluster_size,
            "ROW_COUNT": row_count,
            "OUTPUT_COUNT": output_count,
            "PREFETCH_DEPTH": prefetch_depth,
            "ALIGNED": geometry.input_count % 4 == 0,
        }
        outputs_per_group = thread_count // cluster_size * output_count
        return Tiling("matvec", outputs_per_group, row_count, block_size=4, constants=constants)

    if traits.is_software:
        return create_tiling(traits.subgroup_size, traits.subgroup_size, output_count=8, prefetch_depth=1)
    if traits.subgroup_size == 1:
        return create_tiling(thread_count=64, cluster_size=16, output_count=4, prefetch_depth=1)
    # Many outputs are enough to occupy the device. With few, each sum is spread over more lanes.
    has_many_outputs = geometry.output_count >= 16 * traits.processor_count
    if row_count > 2:
        cluster_size = 32 if has_many_outputs else traits.default_thread_count
        return create_tiling(traits.default_thread_count, cluster_size, output_count=4, prefetch_depth=2)
    quad_count = ceil_div(geometry.input_count, 4)
    thread_count = traits.default_thread_count if has_many_outputs else min(traits.max_thread_count, 256)
    cluster_size = min(round_up_to_power_of_two(quad_count), thread_count)
    return create_tiling(
        thread_count,
        cluster_size,
        output_count=4 if has_many_outputs else 2,
        prefetch_depth=min(ceil_div(quad_count, cluster_size), 2 if has_many_outputs else 3),
    )


def _choose_direct_tiling(geometry: MatmulGeometry, traits: VulkanTraits) -> Tiling:
    if traits.is_software:
        thread_count = traits.subgroup_size
        # A large tile runs four times as fast, but takes longer to compile than a small product takes to run.
        is_small = geometry.multiplication_count < 2**23
        if geometry.output_count < 4:
            output_count = 1
        elif geometry.output_count < 24 or is_small:
            output_count = 8
        else:
            output_count = 32
        register_columns = 1 if geometry.column_count <= thread_count or is_small else 4
        shuffles_weights = thread_count > 1 and output_count % thread_count == 0
    else:
        useful_thread_count = max(traits.subgroup_size, round_up_to_power_of_two(geometry.column_count))
        thread_count = min(traits.default_thread_count, useful_thread_count)
        output_count = min(round_up_to_power_of_two(geometry.output_count), 8)
        register_columns = 1
        shuffles_weights = False
    tile = TileShape(
        output_count=output_count,
        column_count=thread_count * register_columns,
        register_outputs=output_count,
        register_columns=register_columns,
        block_size=4,
    )
    return _create_register_tiling("direct", tile, SHUFFLE_WEIGHTS=shuffles_weights)


def _estimate_cycles(
    geometry: MatmulGeometry, traits: VulkanTraits, tiling: Tiling, throughput: float
) -> float:
    """Estimate the run time, in cycles of processors that do 64 multiply-adds per cycle."""
    tile_count = tiling.count_tiles(geometry.output_count, geometry.column_count)
    workgroup_count = geometry.batch_size * geometry.group_count * tile_count * tiling.split_count
    slice_count = ceil_div(geometry.input_count, tiling.block_size) * geometry.tap_count
    sum_length = ceil_div(slice_count, tiling.split_count) * tiling.block_size
    groups_per_processor = ceil_div(workgroup_count, traits.processor_count)
    # A processor needs several hundred threads to hide memory latency.
    utilization = min(1.0, 0.2 + 0.8 * groups_per_processor * tiling.constants["THREAD_COUNT"] / 336)
    results_per_processor = groups_per_processor * tiling.output_count * tiling.column_count
    cycles = results_per_processor * (sum_length / throughput + 26) / (64 * utilization)
    if tiling.split_count > 1:  # a second launch adds up the partial sums
        cycles += 4000 + geometry.result_count * tiling.split_count / (4 * traits.processor_count)
    return cycles
