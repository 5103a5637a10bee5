"""Rules for the layers of neural networks, ONNX Runtime's fused ones included."""

from collections.abc import Sequence
from functools import partial, reduce

from edge.runtime.load.row_analysis.nodes import Node, Rule, for_each, place
from edge.runtime.load.row_analysis.sizes import Size, counts_rows, divide, multiply, total, unknown
from edge.runtime.load.row_analysis.values import (
    ACROSS_ROWS,
    UNKNOWN_FORM,
    USES_BATCH_SIZE,
    Axis,
    Rows,
    Unproved,
    Value,
    broadcast,
    broadcast_axis,
    length,
    same_axis,
    tensor,
    within_rows,
)

#: With these, a scale of 1 maps each place to itself.
_PLAIN_COORDINATES = (b"half_pixel", b"half_pixel_symmetric", b"pytorch_half_pixel", b"align_corners", b"asymmetric")


def _samples(value: Value) -> tuple[Axis, list[Size]]:
    """The first axis, whose places a layer treats apart, and the others, along which it works."""
    return value.axes[0], within_rows(value.axes[1:])


def _common_samples(node: Node, *positions: int) -> Axis:
    return reduce(same_axis, (_samples(value)[0] for value in node.given_at(*positions)))


def _windows(node: Node, sides: Sequence[Size], kernel: Sequence[Axis]) -> list[Size]:
    """How many times a kernel fits along each side."""
    rank, mode = len(sides), node.attribute("auto_pad", b"NOTSET")
    strides, dilations = node.attribute("strides") or [1] * rank, node.attribute("dilations") or [1] * rank
    pads, rounds_up = node.attribute("pads") or [0] * 2 * rank, node.attribute("ceil_mode", 0)
    counts: list[Size] = []
    for index, (side, width, stride) in enumerate(zip(sides, kernel, strides, strict=True)):
        same = mode.startswith(b"SAME")
        if not isinstance(width, int) or (same and dilations[index] != 1) or (mode == b"VALID" and any(pads)):
            counts.append(unknown())
            continue
        slack = -1 if same else pads[index] + pads[rank + index] - (width - 1) * dilations[index] - 1
        if not isinstance(side, int):
            origin = (side, slack, stride, rounds_up and (pads[index], mode))
            counts.append(side if (slack, stride) == (-1, 1) and not rounds_up else unknown("windows", *origin))
            continue
        count = (side + slack + (stride - 1 if rounds_up else 0)) // stride + 1
        # Runtimes differ on a window that starts in the padding, and on a kernel wider than its input.
        disputed = side + slack < 0 or (rounds_up and (mode != b"NOTSET" or (count - 1) * stride >= side + pads[index]))
        counts.append(unknown() if disputed else count)
    return counts


def _convolution(node: Node, weight: int = 1) -> Value:
    batch, (_, *sides) = _samples(node[0])
    summand = node.optional(3) if node.operator == "com.microsoft.FusedConv" else None
    node.require_shared(*range(1, len(node.operands) if summand is None else 3))
    node.require_unset("channels_last")
    filters, _, *kernel = node[weight].axes
    shape = [batch, filters, *_windows(node, sides, kernel)]
    return tensor(shape if summand is None else map(same_axis, shape, summand.axes))


def _transposed_convolution(node: Node) -> Value:
    node.require_shared_from(1)
    batch, (_, *sides) = _samples(node[0])
    _, filters, *kernel = within_rows(node[1].axes)
    rank = len(sides)
    strides, dilations = node.attribute("strides") or [1] * rank, node.attribute("dilations") or [1] * rank
    pads, extra = node.attribute("pads") or [0] * 2 * rank, node.attribute("output_padding") or [0] * rank
    plain = not node.attribute("output_shape") and node.attribute("auto_pad", b"NOTSET") == b"NOTSET"
    shape = [batch, multiply(filters, node.attribute("group", 1))]
    for index, (side, width, stride) in enumerate(zip(sides, kernel, strides, strict=True)):
        if plain and isinstance(width, int):
            slack = (width - 1) * dilations[index] + 1 - stride + extra[index] - pads[index] - pads[rank + index]
            shape.append(total([multiply(side, stride), slack]))
        else:
            shape.append(unknown())
    return tensor(shape)


def _pool(node: Node) -> Value:
    """MaxPool's second output is left unproved: its indices count from the start of the batch."""
    node.require_shared_from(1)
    batch, rest = _samples(node[0])
    last = node.attribute("channels_last", 0)
    sides = rest[:-1] if last else rest[1:]
    counts = [1] * len(sides) if "Global" in node.operator else _windows(node, sides, node.attribute("kernel_shape"))
    return tensor([batch, *counts, rest[-1]] if last else [batch, rest[0], *counts])


def _per_sample(node: Node) -> Value:
    node.require_shared_from(1)
    _samples(node[0])
    return tensor(node[0].axes)


def _batch_normalization(node: Node) -> Value:
    if node.attribute("training_mode", 0) or len(node.proto.output) > 1:
        raise Unproved(ACROSS_ROWS)
    return _per_sample(node)


def _layer_normalization(node: Node) -> list[Value]:
    axes = node[0].axes
    first = place(node.attribute("axis", -1), len(axes))
    within_rows(axes[first:])
    node.require_shared_from(1)
    broadcast([value.axes for value in node.given()])
    statistic = tensor([*axes[:first], *[1] * (len(axes) - first)])
    return [tensor(axes), statistic, statistic]


def _skip_layer_normalization(node: Node) -> list[Value]:
    node.require_shared_from(2)
    axes = node[0].axes
    within_rows(axes[-1:])
    if tensor(broadcast([axes, node[1].axes])).batch_axis != node[0].batch_axis:
        raise Unproved(ACROSS_ROWS)
    # A shorter `skip` is repeated through the data in row-major order, which suits only a leading batch axis.
    if node[1].axes != axes:
        _samples(node[0])
    statistic = tensor([*axes[:-1], 1])
    return [tensor(axes), statistic, statistic, tensor(axes)]


def _embed_layer_normalization(node: Node) -> list[Value]:
    node.require_shared(2, 3, 4, 5, 6)
    batch = _common_samples(node, 0, 1, 7)
    _require_broadcast(node, batch, 8)
    embedded = tensor([batch, node[0].axes[1], node[2].axes[1]])
    return [embedded, tensor([batch]), embedded]


def _require_broadcast(node: Node, batch: Axis, *positions: int) -> None:
    """For masks and positions, which are given for each sample or once for all."""
    for value in node.given_at(*positions):
        if isinstance(broadcast_axis(batch, _samples(value)[0]), Rows) != isinstance(batch, Rows):
            raise Unproved(ACROSS_ROWS)


def _fused_attention(node: Node) -> Value:
    node.require_shared(1, 2)
    if node.given_at(4) or node.given(6):
        raise Unproved(UNKNOWN_FORM)
    batch = _common_samples(node, 0)
    _require_mask(node, batch, 3)
    _require_broadcast(node, batch, 5)
    widths = node.attribute("qkv_hidden_sizes") or [divide(length(node[1].axes[1]), 3) or unknown()]
    return tensor([batch, node[0].axes[1], widths[-1]])


def _require_mask(node: Node, batch: Axis, position: int) -> None:
    """A mask of one axis has several layouts, which are told apart by comparing its length with the batch size."""
    mask = node.optional(position)
    if mask is not None and len(mask.axes) == 1 and mask.axes[0] != batch:
        raise Unproved(UNKNOWN_FORM)
    _require_broadcast(node, batch, position)


def _multi_head_attention(node: Node) -> Value:
    node.require_shared(3)
    if node.given(8):
        raise Unproved(UNKNOWN_FORM)
    batch = _common_samples(node, 0, 1, 2, 6, 7)
    _require_mask(node, batch, 4)
    _require_broadcast(node, batch, 5)
    values = node.optional(2)
    return tensor([batch, node[0].axes[1], values.axes[2] if values and len(values.axes) == 3 else unknown()])


def _attention(node: Node) -> Value:
    batch = _common_samples(node, 0, 1, 2, 4, 5, 6)
    if (mask := node.optional(3)) is not None and len(mask.axes) == 4:
        _require_broadcast(node, batch, 3)
    else:
        node.require_shared(3)
    query, values = node[0].axes, node[2].axes
    if len(query) == 4:
        return tensor([batch, *query[1:3], values[3]])
    width = divide(multiply(length(values[2]), node.attribute("q_num_heads")), node.attribute("kv_num_heads"))
    return tensor([batch, query[1], width or unknown()])


def _rotary_embedding(node: Node) -> Value:
    node.require_unset("is_packed_batching")
    is_standard = node.operator == "RotaryEmbedding"
    tables, positions = ((1, 2), 3) if is_standard else ((2, 3), 1)
    if is_standard and node.optional(positions) is None:
        _require_broadcast(node, _common_samples(node, 0), *tables)
        return tensor(node[0].axes)
    node.require_shared(*tables)
    # Positions of one axis are an offset for the whole batch.
    if len(node[positions].axes) < 2:
        node.require_shared(positions)
    _require_broadcast(node, _common_samples(node, 0), positions)
    return tensor(node[0].axes)


def _recurrent(node: Node) -> list[Value]:
    node.require_shared(1, 2, 3, 7)
    node.require_unset("layout")
    steps, batch, features = node[0].axes
    within_rows([steps, features])
    for position, index in ((4, 0), (5, 1), (6, 1)):
        if (value := node.optional(position)) is not None:
            within_rows(value.axes[:index] + value.axes[index + 1 :])
            batch = same_axis(batch, value.axes[index])
    directions, _, width = node[2].axes
    state = tensor([directions, batch, width])
    return [tensor([steps, directions, batch, width]), state, state]


def _resize(node: Node) -> Value:
    node.require_shared_from(1)
    shape = list(node[0].axes)
    coordinates = node.attribute("coordinate_transformation_mode", b"half_pixel")
    floors = (coordinates, node.attribute("nearest_mode")) == (b"tf_half_pixel_for_nn", b"floor")
    plain = coordinates in _PLAIN_COORDINATES or (floors and node.attribute("mode", b"nearest") == b"nearest")
    if not plain or node.attribute("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        raise Unproved(UNKNOWN_FORM)
    indices, sizes = node.attribute("axes") or range(len(shape)), node.sizes(3)
    scales = () if sizes else node.setting(2 if len(node.operands) > 2 else 1, "scales") or ()
    for index, wanted in zip(indices, sizes or scales, strict=True):
        if wanted == (length(shape[index]) if sizes else 1):
            continue
        if counts_rows(wanted):
            raise Unproved(USES_BATCH_SIZE)
        (side,) = within_rows([shape[index]])
        if isinstance(wanted, float):
            shape[index] = multiply(side, int(wanted)) if wanted.is_integer() else unknown("scaled", side, wanted)
        else:
            shape[index] = wanted if sizes else unknown()
    return tensor(shape)


def _grid_sample(node: Node) -> Value:
    return tensor([_common_samples(node, 0, 1), node[0].axes[1], *node[1].axes[1:-1]])


def _short_time_fourier(node: Node) -> Value:
    node.require_shared_from(1)
    return tensor([_samples(node[0])[0], unknown(), unknown(), 2])


def _dropout(node: Node) -> list[Value]:
    """In training it is random, and never comes here."""
    return [Value(node[0].shape, node[0].batch_axis)] * 2


RULES: dict[str, Rule] = {
    **for_each("Conv ConvInteger com.microsoft.FusedConv", _convolution),
    **for_each("QLinearConv com.microsoft.QLinearConv", partial(_convolution, weight=3)),
    **for_each("AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool", _pool),
    **for_each("QLinearAveragePool QLinearGlobalAveragePool", _pool, "com.microsoft"),
    **for_each("GroupNormalization InstanceNormalization LRN com.microsoft.GroupNorm", _per_sample),
    **for_each("LayerNormalization RMSNormalization SimplifiedLayerNormalization", _layer_normalization),
    **for_each("SkipLayerNormalization SkipSimplifiedLayerNormalization", _skip_layer_normalization, "com.microsoft"),
    **for_each("RotaryEmbedding com.microsoft.RotaryEmbedding", _rotary_embedding),
    **for_each("GRU LSTM RNN", _recurrent),
    **for_each("Resize Upsample", _resize),
    **for_each("GridSample com.microsoft.GridSample", _grid_sample),
    **for_each("BlackmanWindow HammingWindow HannWindow", lambda node: tensor([unknown()])),
    "Attention": _attention,
    "BatchNormalization": _batch_normalization,
    "ConvTranspose": _transposed_convolution,
    "Dropout": _dropout,
    "STFT": _short_time_fourier,
    "com.microsoft.Attention": _fused_attention,
    "com.microsoft.EmbedLayerNormalization": _embed_layer_normalization,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
}
