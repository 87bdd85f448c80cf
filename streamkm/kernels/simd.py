"""Explicit SIMD for Numba: a vector type, and intrinsics that emit LLVM vector instructions.

There are two kinds of vector. An *f64x4* has four float64 lanes on every CPU, so that a sum over features has the
same rounding on all of them. A *wide* vector occupies several native registers, so its lane count depends on the CPU,
and its lanes are never combined with each other.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

CPU_FEATURES = (config.CPU_FEATURES if config.CPU_FEATURES is not None else codegen.get_host_cpu_features()).split(",")
_REGISTER_BYTES = 64 if "+avx512f" in CPU_FEATURES else 32 if "+avx" in CPU_FEATURES else 16
#: The float32 lanes of one register: 16 with AVX-512, 8 with AVX2, 4 with NEON or SSE.
REGISTER_LANES = _REGISTER_BYTES // 4
#: The lanes of a wide vector: two registers of float32 or four of float64.
WIDE_LANES = 2 * REGISTER_LANES
#: A lane count that is the same on every CPU, for data that is too small to fill wide vectors.
VECTOR_LANES = 16

#: Casts an integer to `intp`, so that Numba does not compile a separate specialization of a callee for a literal.
as_index: Callable[[Any], int] = np.intp  # type: ignore[assignment]

_INT32 = ir.IntType(32)
_LLVM_ELEMENT_TYPES = {types.float32: ir.FloatType(), types.float64: ir.DoubleType(), types.int32: _INT32}


class VectorType(types.Type):
    """The Numba type of a SIMD vector with `lane_count` elements of `dtype`."""

    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype = dtype
        self.lane_count = lane_count
        super().__init__(f"{dtype}x{lane_count}")

    @property
    def llvm_type(self) -> Any:
        return ir.VectorType(_LLVM_ELEMENT_TYPES[self.dtype], self.lane_count)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


_F64X4 = VectorType(types.float64, 4)


def _emit_shuffle(builder: Any, a: Any, b: Any, mask: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT32, len(mask)), mask))


def emit_broadcast(builder: Any, scalar: Any, lane_count: int) -> Any:
    """Emit a vector with `scalar` in each of `lane_count` lanes."""
    single_lane = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, _INT32(0))
    return _emit_shuffle(builder, single_lane, single_lane, [0] * lane_count)


def _emit_cast(builder: Any, value: Any, target_type: VectorType) -> Any:
    if value.type == target_type.llvm_type:
        return value
    casts = {types.float64: builder.fpext, types.float32: builder.fptrunc, types.int32: builder.fptosi}
    return casts[target_type.dtype](value, target_type.llvm_type)


def emit_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, indices: list[Any], lane_count: int = 0
) -> Any:
    """Emit a pointer to `array[indices]`, cast to a vector pointer if `lane_count` is not 0."""
    pointer = cgutils.get_item_pointer(
        context, builder, array_type, context.make_array(array_type)(context, builder, array), indices
    )
    if not lane_count:
        return pointer
    return builder.bitcast(pointer, VectorType(array_type.dtype, lane_count).llvm_type.as_pointer())


def emit_math_call(builder: Any, name: str, vector_type: VectorType, args: Any) -> Any:
    """Emit a call to the LLVM intrinsic `name`, whose `args` and result all have `vector_type`."""
    signature = ir.FunctionType(vector_type.llvm_type, [vector_type.llvm_type] * len(args))
    name = f"llvm.{name}.v{vector_type.lane_count}f{vector_type.dtype.bitwidth}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _define_operator(function: Any, instruction: str) -> None:
    """Lower the operator `function` to the lane-wise LLVM `instruction`. A scalar right operand is broadcast."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left_type, right_type = signature.args
        right = args[1]
        if not isinstance(right_type, VectorType):
            scalar = context.cast(builder, right, right_type, left_type.dtype)
            right = emit_broadcast(builder, scalar, left_type.lane_count)
        return getattr(builder, instruction)(args[0], right)

    type_callable(function)(lambda _: lambda a, b: a if isinstance(a, VectorType) else None)
    lower_builtin(function, VectorType, VectorType)(emit)
    lower_builtin(function, VectorType, types.Number)(emit)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def splat(_: Any, like: Any, scalar: Any) -> Any:
    """Return a vector of the same type as `like`, with `scalar` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_broadcast(builder, context.cast(builder, args[1], scalar, like.dtype), like.lane_count)

    return like(like, scalar), emit


@intrinsic
def zero_f64x4(_: Any) -> Any:
    """Return an f64x4 of zeros."""
    return _F64X4(), lambda *_: ir.Constant(_F64X4.llvm_type, None)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c`, as a fused multiply-add if the CPU supports it."""
    return a(a, a, a), lambda context, builder, signature, args: emit_math_call(builder, "fmuladd", a, args)


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    """Return the lane-wise square root of `a`."""
    return a(a), lambda context, builder, signature, args: emit_math_call(builder, "sqrt", a, args)


@intrinsic
def select_less(_: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Select `if_true` in the lanes where `a < b`, and `if_false` in the others. A comparison with NaN is false."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", args[0], args[1]), args[2], args[3])

    return a(a, a, a, a), emit


@intrinsic
def is_any_less_equal(_: Any, a: Any, b: Any) -> Any:
    """Return whether `a <= b` in at least one lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mask = builder.bitcast(builder.fcmp_ordered("<=", args[0], args[1]), ir.IntType(a.lane_count))
        return builder.icmp_unsigned("!=", mask, mask.type(0))

    return types.boolean(a, a), emit


def _build_reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Return an intrinsic that reduces a vector to a scalar by repeatedly applying `combine` to its two halves."""

    def reduce_lanes(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = args[0]
            half = vector.lane_count // 2
            while half:
                low = _emit_shuffle(builder, value, value, list(range(half)))
                high = _emit_shuffle(builder, value, value, list(range(half, 2 * half)))
                value = combine(builder, low, high)
                half = half // 2
            return builder.extract_element(value, _INT32(0))

        return vector.dtype(vector), emit

    return intrinsic(reduce_lanes)


#: Returns the sum of a vector's lanes.
reduce_sum = _build_reduction(lambda builder, a, b: builder.fadd(a, b))
#: Returns the minimum of a vector's lanes.
reduce_min = _build_reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))


def _build_loader(lane_count: int) -> Any:
    """Return an intrinsic that loads `matrix[i, j : j + lane_count]` from a C-ordered matrix, with no bounds check."""

    def load_lanes(_: Any, matrix: Any, i: Any, j: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.load(emit_pointer(context, builder, matrix, args[0], args[1:], lane_count), align=4)

        return VectorType(matrix.dtype, lane_count)(matrix, types.intp, types.intp), emit

    return intrinsic(load_lanes)


load_wide_vector = _build_loader(WIDE_LANES)
load_narrow_vector = _build_loader(REGISTER_LANES)
load_vector = _build_loader(VECTOR_LANES)


@intrinsic
def store_vector(_: Any, matrix: Any, i: Any, j: Any, vector: Any) -> Any:
    """Store a `vector` of any lane count at `matrix[i, j]`, cast to the matrix's dtype, with no bounds check."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = _emit_cast(builder, args[3], VectorType(matrix.dtype, vector.lane_count))
        builder.store(value, emit_pointer(context, builder, matrix, args[0], args[1:3], vector.lane_count), align=4)

    return types.none(matrix, types.intp, types.intp, vector), emit


def _emit_masked_access(
    context: Any, builder: Any, array_type: Any, args: Any, access_vector: Any, access_lane: Any
) -> None:
    """Emit an access to `array[i, j : j + 4]`, where `args` starts with the array, `i` and `j`.

    It is `access_vector(pointer)` if the four elements are contiguous and in bounds, and otherwise
    `access_lane(lane, pointer)` for each element that is in bounds.
    """
    array, i, j = args[:3]
    column_count = builder.extract_value(context.make_array(array_type)(context, builder, array).shape, 1)
    remaining_count = builder.sub(column_count, j)

    def emit_lane(lane: int) -> None:
        access_lane(_INT32(lane), emit_pointer(context, builder, array_type, array, [i, builder.add(j, j.type(lane))]))

    with builder.if_else(builder.icmp_signed(">=", remaining_count, j.type(4))) as (then, otherwise):
        with then:
            if array_type.layout == "C":
                access_vector(emit_pointer(context, builder, array_type, array, [i, j], 4))
            else:
                for lane in range(4):
                    emit_lane(lane)
        with otherwise:
            for lane in range(3):
                with builder.if_then(builder.icmp_signed(">", remaining_count, j.type(lane))):
                    emit_lane(lane)


@intrinsic
def load_f64x4(_: Any, matrix: Any, i: Any, j: Any) -> Any:
    """Load `matrix[i, j : j + 4]` as float64, from any memory layout. Lanes past the last column are zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        slot = cgutils.alloca_once_value(builder, ir.Constant(VectorType(matrix.dtype, 4).llvm_type, None))

        def load_all_lanes(pointer: Any) -> None:
            builder.store(builder.load(pointer, align=4), slot)

        def load_lane(lane: Any, pointer: Any) -> None:
            builder.store(builder.insert_element(builder.load(slot), builder.load(pointer), lane), slot)

        _emit_masked_access(context, builder, matrix, args, load_all_lanes, load_lane)
        return _emit_cast(builder, builder.load(slot), _F64X4)

    return _F64X4(matrix, types.intp, types.intp), emit


@intrinsic
def store_f64x4(_: Any, matrix: Any, i: Any, j: Any, vector: Any) -> Any:
    """Store `vector` in `matrix[i, j : j + 4]`. Lanes past the last column are skipped."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = _emit_cast(builder, args[3], VectorType(matrix.dtype, 4))

        def store_all_lanes(pointer: Any) -> None:
            builder.store(value, pointer, align=4)

        def store_lane(lane: Any, pointer: Any) -> None:
            builder.store(builder.extract_element(value, lane), pointer)

        _emit_masked_access(context, builder, matrix, args, store_all_lanes, store_lane)

    return types.none(matrix, types.intp, types.intp, _F64X4), emit


@intrinsic
def transpose_block(_: Any, tile: Any, rows: Any, row_indices: Any, lane: Any, j: Any, origin: Any) -> Any:
    """Transpose four features of `REGISTER_LANES` rows into `tile`, relative to `origin`.

    For f < 4 and r < `REGISTER_LANES`, it sets
    `tile[j + f, lane + r] = rows[row_indices[lane + r], j + f] - origin[0, j + f]`.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        first_lane = args[3]
        column = args[4]
        index_type = first_lane.type

        def load_features(array_type: Any, array: Any, row: Any) -> Any:
            return builder.load(emit_pointer(context, builder, array_type, array, [row, column], 4), align=4)

        def load_row_index(r: int) -> Any:
            return builder.load(
                emit_pointer(context, builder, row_indices, args[2], [builder.add(first_lane, index_type(r))])
            )

        def concatenate_rows(start: int) -> Any:
            # Rows start, start + 4, ... share a register, so the shuffles below stay inside 128-bit lanes.
            vectors = [load_features(rows, args[1], load_row_index(r)) for r in range(start, REGISTER_LANES, 4)]
            while len(vectors) > 1:
                mask = list(range(2 * vectors[0].type.count))
                vectors = [_emit_shuffle(builder, a, b, mask) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
            return _emit_cast(builder, builder.fsub(vectors[0], offset), VectorType(types.float32, REGISTER_LANES))

        def interleave_lanes(a: Any, b: Any, pattern: tuple[int, ...]) -> Any:
            mask = [start + p % 4 + REGISTER_LANES * (p // 4) for start in group_starts for p in pattern]
            return _emit_shuffle(builder, a, b, mask)

        group_starts = range(0, REGISTER_LANES, 4)
        offset = load_features(origin, args[5], index_type(0))
        offset = _emit_shuffle(builder, offset, offset, [0, 1, 2, 3] * len(group_starts))
        a, b, c, d = (concatenate_rows(start) for start in range(4))
        for f in range(4):
            pairs = (0, 4, 1, 5) if f < 2 else (2, 6, 3, 7)
            value = interleave_lanes(
                interleave_lanes(a, b, pairs), interleave_lanes(c, d, pairs), (2, 3, 6, 7) if f % 2 else (0, 1, 4, 5)
            )
            indices = [builder.add(column, index_type(f)), first_lane]
            builder.store(value, emit_pointer(context, builder, tile, args[0], indices, REGISTER_LANES), align=4)

    return types.none(tile, rows, row_indices, types.intp, types.intp, origin), emit


@intrinsic
def view_as_row(_: Any, record: Any) -> Any:
    """Return a view of `record`, a bytes object of packed float64 values, as a matrix with one row."""
    array_type = types.Array(types.float64, 2, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = context.make_array(record)(context, builder, args[0])
        row = context.make_array(array_type)(context, builder)
        index_type = source.nitems.type
        context.populate_array(
            row,
            data=builder.bitcast(source.data, row.data.type),
            shape=[index_type(1), builder.udiv(source.nitems, index_type(8))],
            strides=[source.nitems, index_type(8)],
            itemsize=index_type(8),
            meminfo=None,
        )
        return row._getvalue()

    return array_type(record), emit


@intrinsic
def prefetch_row(_: Any, array: Any, row: Any) -> Any:
    """Prefetch the first, middle and last cache lines of `array[row]` for writing. `array` must be contiguous."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        array_struct = context.make_array(signature.args[0])(context, builder, args[0])
        stride = builder.extract_value(array_struct.strides, 0)
        row_index = context.cast(builder, args[1], signature.args[1], types.intp)
        start = builder.gep(builder.bitcast(array_struct.data, cgutils.voidptr_t), [builder.mul(row_index, stride)])
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for offset in stride.type(0), builder.ashr(stride, stride.type(1)), builder.sub(stride, stride.type(1)):
            builder.call(function, [builder.gep(start, [offset]), _INT32(1), _INT32(3), _INT32(1)])

    return types.void(array, row), emit
