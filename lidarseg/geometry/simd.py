"""SIMD vectors for kernels whose loops LLVM does not vectorize well by itself.

A vector is 64 bytes: 16 lanes of float32 or 8 of float64. LLVM maps it to the registers of any processor. Vectors
exist only inside kernels, where they support `+`, `-`, `*` and `/`. A number as an operand is copied to all lanes.
`simd_memory.py` loads and stores them.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

VECTOR_BITS = 512
LANE_COUNT, FLOAT64_LANE_COUNT = VECTOR_BITS // 32, VECTOR_BITS // 64
INDEX_TYPE = ir.IntType(32)

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic
"""Numba's decorator. Kernels call the decorated function without its first parameter, and with values for types."""


class VectorType(types.Type):
    """Numba's type for a vector."""

    def __init__(self, lane_type: types.Float) -> None:
        self.lane_type = lane_type
        super().__init__(f"Vector({lane_type})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        lane = manager.lookup(vector_type.lane_type).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(lane, VECTOR_BITS // vector_type.lane_type.bitwidth))


def _find_vector_type(*operand_types: types.Type) -> VectorType | None:
    return next((operand for operand in operand_types if isinstance(operand, VectorType)), None)


def make_constant(bit_count: int, lane_count: int, value: int) -> ir.Constant:
    return ir.Constant(ir.VectorType(ir.IntType(bit_count), lane_count), [value] * lane_count)


def repeat_scalar(builder: ir.IRBuilder, scalar: ir.Value, lane_count: int) -> ir.Value:
    vector = builder.insert_element(ir.VectorType(scalar.type, lane_count)(ir.Undefined), scalar, INDEX_TYPE(0))
    return builder.shuffle_vector(vector, vector, make_constant(32, lane_count, 0))


def call_function(builder: ir.IRBuilder, name: str, result_type: ir.Type, arguments: list[ir.Value]) -> ir.Value:
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def _convert_operand(context: Any, builder: ir.IRBuilder, value: Any, source: types.Type, target: VectorType) -> Any:
    if source == target:
        return value
    scalar = context.cast(builder, value, source, target.lane_type)
    return repeat_scalar(builder, scalar, context.get_value_type(target).count)


def _generate_lanewise(build: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    """Return a code generator that calls `build(builder, *vectors)`."""

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        operands = zip(arguments, signature.args)
        return build(builder, *(_convert_operand(context, builder, *pair, signature.return_type) for pair in operands))

    return generate_code


def _register_operator(function: Callable[..., Any], instruction: str) -> None:
    type_callable(function)(lambda _: lambda first, second: _find_vector_type(first, second))
    generate_code = _generate_lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    for operands in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(function, *operands)(generate_code)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _register_operator(getattr(operator, _name), _instruction)
    _register_operator(getattr(operator, f"i{_name}"), _instruction)


def _select_greater(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, if_true: ir.Value, if_false: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), if_true, if_false)


@intrinsic
def select_greater(_: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """`if_true if a > b else if_false`, in each lane."""
    vector_type: Any = _find_vector_type(a, b, if_true, if_false)
    return vector_type(a, b, if_true, if_false), _generate_lanewise(_select_greater)


@intrinsic
def select_max(_: Any, a: Any, b: Any) -> Any:
    vector_type: Any = _find_vector_type(a, b)
    return vector_type(a, b), _generate_lanewise(lambda builder, a, b: _select_greater(builder, a, b, a, b))


@intrinsic
def select_min(_: Any, a: Any, b: Any) -> Any:
    vector_type: Any = _find_vector_type(a, b)
    return vector_type(a, b), _generate_lanewise(lambda builder, a, b: _select_greater(builder, b, a, a, b))


@intrinsic
def fill_vector(_: Any, value: Any) -> Any:
    """A vector with the float32 or float64 `value` in all lanes."""
    return VectorType(value)(value), _generate_lanewise(lambda _, vector: vector)


@intrinsic
def compute_square_root(_: Any, vector: Any) -> Any:
    def call_sqrt(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
        name = f"llvm.sqrt.v{values.type.count}f{vector.lane_type.bitwidth}"
        return call_function(builder, name, values.type, [values])

    return vector(vector), _generate_lanewise(call_sqrt)


def _generate_reduction(combine: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]) -> Callable[..., ir.Value]:
    def generate_code(_: Any, builder: ir.IRBuilder, __: Any, arguments: Any) -> ir.Value:
        (vector,) = arguments
        while (half := vector.type.count // 2) > 0:
            halves = (ir.VectorType(INDEX_TYPE, half)(list(range(first, first + half))) for first in (0, half))
            vector = combine(builder, *(builder.shuffle_vector(vector, vector, lanes) for lanes in halves))
        return builder.extract_element(vector, INDEX_TYPE(0))

    return generate_code


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    return vector.lane_type(vector), _generate_reduction(lambda builder, a, b: _select_greater(builder, a, b, a, b))


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    return vector.lane_type(vector), _generate_reduction(lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def find_first_equal(_: Any, vector: Any, value: Any) -> Any:
    """The index of the first lane that equals the number `value`, or the lane count if there is none."""

    def generate_code(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> ir.Value:
        matches = builder.fcmp_ordered(
            "==", arguments[0], _convert_operand(context, builder, arguments[1], value, vector)
        )
        lane = builder.cttz(builder.bitcast(matches, ir.IntType(matches.type.count)), cgutils.false_bit)
        return builder.zext(lane, ir.IntType(64))

    return types.int64(vector, value), generate_code


@intrinsic
def replace_low_bits(_: Any, vector: Any, mask: Any, bits: Any) -> Any:
    """Replace the bits `mask` of each lane of a float64 vector with the integer `bits`."""

    def generate_code(_: Any, builder: ir.IRBuilder, __: Any, arguments: Any) -> ir.Value:
        mask, bits = (repeat_scalar(builder, value, FLOAT64_LANE_COUNT) for value in arguments[1:])
        kept_bits = builder.and_(builder.bitcast(arguments[0], mask.type), builder.not_(mask))
        return builder.bitcast(builder.or_(kept_bits, bits), arguments[0].type)

    return vector(vector, types.int64, types.int64), generate_code


@intrinsic
def split_exponent(_: Any, vector: Any) -> Any:
    """Return 2 ** n and `vector` - n, for the integers n nearest to a float32 vector within [-126, 127]."""

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        (values,) = arguments
        bias, mantissa_bits = make_constant(32, LANE_COUNT, 127), make_constant(32, LANE_COUNT, 23)
        exponents = builder.fptosi(builder.fadd(values, values.type([127.5] * LANE_COUNT)), bias.type)
        powers = builder.bitcast(builder.shl(exponents, mantissa_bits), values.type)
        remainders = builder.fsub(values, builder.sitofp(builder.sub(exponents, bias), values.type))
        return context.make_tuple(builder, signature.return_type, [powers, remainders])

    return types.UniTuple(vector, 2)(vector), generate_code
