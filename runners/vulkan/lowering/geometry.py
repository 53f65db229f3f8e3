"""Express a linear layer or a convolution as the matrix product of matmul.glsl."""

from dataclasses import dataclass
from math import prod

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import DType, Graph, Node
from ttsconform.runners.vulkan.arithmetic import ceil_div, round_up

# Listed by name, so that a new matrix product is unsupported until get_matmul_geometry handles it.
MATMUL_OPS = ("linear", "conv1d", "conv_transpose1d")


@dataclass(frozen=True, kw_only=True)
class MatmulGeometry:
    """The dimensions of a product of [outputs, inputs * taps] by [inputs * taps, columns], per group."""

    op: str
    weight_type: DType
    channel_count: int  # output channels in one group
    input_count: int  # input channels in one group
    column_count: int  # rows of a sequence, or time steps of a signal
    x_stride: int
    y_stride: int
    batch_size: int = 1
    group_count: int = 1
    tap_count: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0
    phase_count: int = 1  # interleaved outputs per channel
    trim: int = 0

    @property
    def is_convolution(self) -> bool:
        """Whether x and y are [channels, length], rather than [rows, features]."""
        return self.op != "linear"

    @property
    def is_transposed(self) -> bool:
        """Whether the op is a transposed convolution."""
        return self.op == "conv_transpose1d"

    @property
    def output_count(self) -> int:
        """The number of rows of one group's weight matrix."""
        return self.channel_count * self.phase_count

    @property
    def result_count(self) -> int:
        """The number of dot products, over all batch items and groups."""
        return self.batch_size * self.group_count * self.output_count * self.column_count

    @property
    def multiplication_count(self) -> int:
        """The number of scalar multiplications."""
        return self.result_count * self.input_count * self.tap_count

    def get_padded_input_count(self, block_size: int) -> int:
        """Return `input_count` as padded in the packed weights.

        A linear layer is padded to a multiple of every block size, so that all kernels share one copy.
        """
        return round_up(self.input_count, block_size if self.is_convolution else 64)

    def get_weight_stride(self, block_size: int) -> int:
        """Return the number of packed weights per output."""
        return self.get_padded_input_count(block_size) * self.tap_count

    def pack_weight(self, weight: Array, block_size: int) -> Array:
        """Rearrange `weight` to [groups, channels, phases, input blocks, taps, block_size], zero-padded."""
        weight = weight.view(f"u{weight.itemsize}")
        if self.is_transposed:
            # Tap t of phase p is the original tap p + (tap_count - 1 - t) * phase_count.
            weight = _pad_axis(weight, axis=2, length=self.tap_count * self.phase_count)
            weight = weight.reshape(
                self.group_count, self.input_count, self.channel_count, self.tap_count, self.phase_count
            )
            weight = weight[:, :, :, ::-1].transpose(0, 2, 4, 1, 3)
        else:
            weight = weight.reshape(self.group_count, self.channel_count, 1, self.input_count, self.tap_count)
        weight = _pad_axis(weight, axis=3, length=self.get_padded_input_count(block_size))
        return weight.reshape(*weight.shape[:3], -1, block_size, self.tap_count).swapaxes(-1, -2)


def get_matmul_geometry(graph: Graph, node: Node) -> MatmulGeometry:
    """Return the geometry of `node`, whose op is one of MATMUL_OPS."""
    x_shape = graph.specs[node.inputs[0]].shape
    y_shape = graph.specs[node.output].shape
    weight_type = graph.get_weight_type(node)
    if node.op == "linear":
        return MatmulGeometry(
            op=node.op,
            weight_type=weight_type,
            channel_count=y_shape[-1],
            input_count=x_shape[-1],
            column_count=prod(x_shape[:-1]),
            x_stride=x_shape[-1],
            y_stride=y_shape[-1],
        )
    kernel_size = graph.specs[node.inputs[1]].shape[2]
    group_count = node.attrs["groups"]
    stride = node.attrs["stride"]
    if node.op == "conv1d":
        op_fields = {
            "column_count": y_shape[-1],
            "tap_count": kernel_size,
            "stride": stride,
            "dilation": node.attrs["dilation"],
            "pad": node.attrs["pad_left"],
        }
    else:
        tap_count = ceil_div(kernel_size, stride)
        op_fields = {
            "column_count": ceil_div(y_shape[-1] + node.attrs["trim_left"], stride),
            "tap_count": tap_count,
            "pad": tap_count - 1,
            "phase_count": stride,
            "trim": node.attrs["trim_left"],
        }
    return MatmulGeometry(
        op=node.op,
        weight_type=weight_type,
        channel_count=y_shape[-2] // group_count,
        input_count=x_shape[-2] // group_count,
        x_stride=x_shape[-1],
        y_stride=y_shape[-1],
        batch_size=prod(x_shape[:-2]),
        group_count=group_count,
        **op_fields,
    )


def _pad_axis(values: Array, axis: int, length: int) -> Array:
    if values.shape[axis] == length:
        return values
    pad_widths = [(0, 0)] * values.ndim
    pad_widths[axis] = (0, length - values.shape[axis])
    return np.pad(values, pad_widths)
