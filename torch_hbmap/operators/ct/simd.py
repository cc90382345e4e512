"""Short SIMD vectors for Numba, whose loop vectoriser does not apply to the projection kernels.

A vector has one lane for each of several images that share their rays. Indices are not checked.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model


class _VectorType(types.Type):
    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype, self.lane_count = dtype, lane_count
        super().__init__(f"Vector({dtype}, {lane_count})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lane_count))


@intrinsic
def load_vector(typing_context: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Return vector `index` of a contiguous `array`. It has as many lanes as the tuple `lanes`."""
    vector = _VectorType(array.dtype, len(lanes))

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _get_pointer(context, builder, array, vector, arguments)
        return builder.load(pointer, typ=context.get_value_type(vector), align=1)

    return vector(array, types.intp, lanes), generate_code


@intrinsic
def store_vector(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Overwrite vector `index` of a contiguous `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _get_pointer(context, builder, array, vector, arguments)
        builder.store(arguments[2], pointer, align=1)

    return types.void(array, types.intp, vector), generate_code


@intrinsic
def create_zero_vector(typing_context: Any, like: Any) -> Any:
    """Return a vector of zeros with the type of `like`."""
    return like(like), lambda context, *_: context.get_constant_null(like)


@intrinsic
def add_scaled(typing_context: Any, addend: Any, scale: Any, vector: Any) -> Any:
    """Return `addend + scale * vector` for a scalar `scale`, which is cast to the lanes' type."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        scales = ir.Constant(arguments[2].type, ir.Undefined)
        for lane in range(vector.lane_count):
            scales = builder.insert_element(scales, arguments[1], ir.IntType(32)(lane))
        flags = ("contract",)
        return builder.fadd(
            arguments[0], builder.fmul(scales, arguments[2], flags=flags), flags=flags
        )

    return vector(vector, vector.dtype, vector), generate_code


def _get_pointer(context: Any, builder: Any, array: Any, vector: Any, arguments: Any) -> Any:
    data = context.make_array(array)(context, builder, arguments[0]).data
    pointer = builder.bitcast(data, context.get_value_type(vector).as_pointer())
    return builder.gep(pointer, [arguments[1]])
