"""Loading and storing the vectors of `simd.py`, along the last axis of C-contiguous arrays. Indices are not checked.

Arrays of float64 give float64 vectors. Arrays of float32, of uint8, and of bfloat16 as its bits in int16 give float32.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lidarseg.geometry.simd import (
    INDEX_TYPE,
    LANE_COUNT,
    VectorType,
    call_function,
    intrinsic,
    make_constant,
    repeat_scalar,
)

BFLOAT16_SHIFT = 16  # bfloat16 is the upper half of float32


def _get_vector_type(array: types.Array) -> VectorType:
    return VectorType(types.float64 if array.dtype == types.float64 else types.float32)


class _Access:
    """Generates the code for the lanes that start at one index of an array."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        array_type, index_type = signature.args[:2]
        assert array_type.layout == "C"
        array = context.make_array(array_type)(context, builder, arguments[0])
        index_values = zip(cgutils.unpack_tuple(builder, arguments[1]), index_type)
        indices = [context.cast(builder, *pair, types.intp) for pair in index_values]
        element = cgutils.get_item_pointer(context, builder, array_type, array, indices)
        self.builder, self.dtype = builder, array_type.dtype
        self.vector_type = context.get_value_type(_get_vector_type(array_type))
        self.lane_count = self.vector_type.count
        self.stored_type = ir.VectorType(context.get_data_type(self.dtype), self.lane_count)
        self.pointer = builder.bitcast(element, self.stored_type.as_pointer())
        self._row_remainder = builder.sub(cgutils.unpack_tuple(builder, array.shape)[-1], indices[-1])
        self._vector_end = builder.gep(element, [INDEX_TYPE(self.lane_count)])
        self._array_end = builder.gep(array.data, [array.nitems])

    def branch_on_row_end(self) -> Any:
        """Return the blocks for a vector that ends within its row, and for one that does not."""
        count = self._row_remainder
        return self.builder.if_else(self.builder.icmp_signed(">=", count, count.type(self.lane_count)), likely=True)

    def branch_on_array_end(self) -> Any:
        return self.builder.if_else(self.builder.icmp_unsigned("<=", self._vector_end, self._array_end), likely=True)

    def build_row_mask(self) -> ir.Value:
        counts = repeat_scalar(self.builder, self.builder.trunc(self._row_remainder, INDEX_TYPE), self.lane_count)
        return self.builder.icmp_signed("<", counts.type(list(range(self.lane_count))), counts)

    def call_masked(self, operation: str, result_type: ir.Type, before: list[Any], after: list[Any]) -> ir.Value:
        """Call LLVM's masked load or store for the lanes within the row. Many processors do this lane by lane."""
        kind = "f" if isinstance(self.dtype, types.Float) else "i"
        name = f"llvm.masked.{operation}.v{self.lane_count}{kind}{self.dtype.bitwidth}.p0"
        arguments = [*before, self.pointer, INDEX_TYPE(1), self.build_row_mask(), *after]
        return call_function(self.builder, name, result_type, arguments)

    def decode_lanes(self, stored: ir.Value) -> ir.Value:
        if self.dtype == types.uint8:
            return self.builder.uitofp(stored, self.vector_type)
        if self.dtype != types.int16:
            return stored
        shift = make_constant(32, LANE_COUNT, BFLOAT16_SHIFT)
        return self.builder.bitcast(self.builder.shl(self.builder.zext(stored, shift.type), shift), self.vector_type)

    def encode_lanes(self, vector: ir.Value) -> ir.Value:
        if self.dtype != types.int16:
            return vector
        shift, half = (make_constant(32, LANE_COUNT, value) for value in (BFLOAT16_SHIFT, 1 << BFLOAT16_SHIFT - 1))
        rounded = self.builder.add(self.builder.bitcast(vector, shift.type), half)
        return self.builder.trunc(self.builder.lshr(rounded, shift), self.stored_type)

    def load_all_lanes(self) -> ir.Value:
        return self.decode_lanes(self.builder.load(self.pointer, align=1))


@intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    """The elements of `array` from the tuple `index` on. Lanes beyond the end of the last axis are zero."""

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        access = _Access(context, builder, signature, arguments)
        result = cgutils.alloca_once(builder, access.vector_type)
        with access.branch_on_row_end() as (within_row, beyond_row):
            with within_row:
                builder.store(access.load_all_lanes(), result)
            with beyond_row, access.branch_on_array_end() as (within_array, beyond_array):
                with within_array:
                    zeros = access.vector_type(None)
                    builder.store(builder.select(access.build_row_mask(), access.load_all_lanes(), zeros), result)
                with beyond_array:
                    stored = access.call_masked("load", access.stored_type, [], [access.stored_type(None)])
                    builder.store(access.decode_lanes(stored), result)
        return builder.load(result)

    return _get_vector_type(array)(array, index), generate_code


@intrinsic
def load_complete_vector(_: Any, array: Any, index: Any) -> Any:
    """As `load_vector`, without its branches. The caller ensures that all lanes lie within `array`."""
    return _get_vector_type(array)(array, index), lambda *arguments: _Access(*arguments).load_all_lanes()


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """The counterpart of `load_vector`, except for uint8. Lanes beyond the end of the last axis are not written."""

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        access = _Access(context, builder, signature, arguments)
        stored = access.encode_lanes(arguments[2])
        with access.branch_on_row_end() as (within_row, beyond_row):
            with within_row:
                builder.store(stored, access.pointer, align=1)
            with beyond_row:
                access.call_masked("store", ir.VoidType(), [stored], [])

    return types.void(array, index, _get_vector_type(array)), generate_code
