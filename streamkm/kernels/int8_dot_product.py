"""Dot products of 8-bit integer vectors, with AVX-512 VNNI (`vpdpbusd`) or AVX2 (`vpmaddubsw` and `vpmaddwd`)."""

from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from streamkm.kernels.simd import CPU_FEATURES, VECTOR_LANES, emit_broadcast, emit_math_call, emit_pointer

_HAS_VNNI = "+avx512vnni" in CPU_FEATURES
#: Whether 8-bit products are available and useful. With AVX-512 but no VNNI, float32 is equally fast.
IS_AVAILABLE = _HAS_VNNI or ("+avx2" in CPU_FEATURES and "+avx512f" not in CPU_FEATURES)
#: `multiply_block` multiplies `BLOCK_ROWS` rows by `BLOCK_CENTERS` centroids, which uses nearly all vector registers.
BLOCK_ROWS = 6 if _HAS_VNNI else 4
_INT32_LANES = 16 if _HAS_VNNI else 8
_REGISTERS_PER_ROW = 4 if _HAS_VNNI else 2
BLOCK_CENTERS = _REGISTERS_PER_ROW * _INT32_LANES
#: With fewer centroids, quantizing a row costs more than it saves.
MIN_CENTERS = 32 if _HAS_VNNI else 64
#: The maximum magnitudes of codes. AVX2 adds pairs of products in 16 bits, which would overflow if both were 127.
MAX_ROW_CODE = 127
MAX_CENTER_CODE = 127 if _HAS_VNNI else 64
#: The offset of the stored row codes, needed because the instruction takes one unsigned operand.
ZERO_POINT = 128

_INT32 = ir.IntType(32)
_INT32_VECTOR = ir.VectorType(_INT32, VECTOR_LANES)
_ACCUMULATOR_TYPE = ir.VectorType(_INT32, _INT32_LANES)
_INT8_VECTOR = ir.VectorType(ir.IntType(8), 4 * _INT32_LANES)
_OPERAND_TYPE = _ACCUMULATOR_TYPE if _HAS_VNNI and llvmlite.binding.llvm_version_info[0] < 22 else _INT8_VECTOR


def _emit_multiply_accumulate(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Add to each lane of `sums` the dot product of the corresponding four bytes of `unsigned` and `signed`."""

    def emit_call(name: str, result_type: Any, *operands: Any) -> Any:
        function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)

    if _HAS_VNNI:
        return emit_call("llvm.x86.avx512.vpdpbusd.512", _ACCUMULATOR_TYPE, sums, unsigned, signed)
    int16_vector = ir.VectorType(ir.IntType(16), 2 * _INT32_LANES)
    pair_sums = emit_call("llvm.x86.avx2.pmadd.ub.sw", int16_vector, unsigned, signed)
    ones = ir.Constant(int16_vector, [1] * 2 * _INT32_LANES)
    return builder.add(sums, emit_call("llvm.x86.avx2.pmadd.wd", _ACCUMULATOR_TYPE, pair_sums, ones))


@intrinsic
def store_codes(_: Any, codes: Any, i: Any, j: Any, vector: Any) -> Any:
    """Round `vector` to integers, store them plus `ZERO_POINT` at `codes[i, j]`, and return the rounded vector.

    `vector` must have `VECTOR_LANES` lanes.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rounded = emit_math_call(builder, "rint", vector, [args[3]])
        shifted = builder.add(
            builder.fptosi(rounded, _INT32_VECTOR), ir.Constant(_INT32_VECTOR, [ZERO_POINT] * VECTOR_LANES)
        )
        truncated = builder.trunc(shifted, ir.VectorType(ir.IntType(8), VECTOR_LANES))
        builder.store(
            truncated,
            builder.bitcast(emit_pointer(context, builder, codes, args[0], args[1:3]), truncated.type.as_pointer()),
            align=1,
        )
        return rounded

    return vector(codes, types.intp, types.intp, vector), emit


@intrinsic
def multiply_block(_: Any, codes: Any, row: Any, packed_codes: Any, block: Any, corrections: Any, out: Any) -> Any:
    """Register-blocked matrix product of `codes[row : row + BLOCK_ROWS]` and the centroids in `packed_codes[block]`.

    `packed_codes` has shape (blocks, features / 4, `BLOCK_CENTERS` * 4). Each accumulator starts at its centroid's
    entry in `corrections`. The dot products are written to `out` as float32.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        index_type = args[1].type
        first_center = builder.mul(args[3], index_type(BLOCK_CENTERS))
        rows = [builder.add(args[1], index_type(r)) for r in range(BLOCK_ROWS)]
        columns = [builder.add(first_center, index_type(_INT32_LANES * s)) for s in range(_REGISTERS_PER_ROW)]

        def emit_argument_pointer(argument: int, indices: list[Any], pointee_type: Any) -> Any:
            pointer = emit_pointer(context, builder, signature.args[argument], args[argument], indices)
            return builder.bitcast(pointer, pointee_type.as_pointer())

        initial = [builder.load(emit_argument_pointer(4, [column], _ACCUMULATOR_TYPE), align=4) for column in columns]
        accumulators = [[cgutils.alloca_once_value(builder, value) for value in initial] for _ in rows]
        word_count = builder.extract_value(context.make_array(packed_codes)(context, builder, args[2]).shape, 1)
        with cgutils.for_range(builder, word_count) as loop:
            center_indices = (
                [args[3], loop.index, index_type(4 * _INT32_LANES * s)] for s in range(_REGISTERS_PER_ROW)
            )
            center_operands = [
                builder.load(emit_argument_pointer(2, indices, _OPERAND_TYPE), align=1) for indices in center_indices
            ]
            for i, row_accumulators in zip(rows, accumulators, strict=True):
                word_pointer = emit_argument_pointer(0, [i, builder.mul(loop.index, index_type(4))], _INT32)
                word = builder.load(word_pointer, align=1)
                row_operand = builder.bitcast(emit_broadcast(builder, word, _INT32_LANES), _OPERAND_TYPE)
                for center_operand, slot in zip(center_operands, row_accumulators, strict=True):
                    sums = _emit_multiply_accumulate(builder, builder.load(slot), row_operand, center_operand)
                    builder.store(sums, slot)
        float_vector = ir.VectorType(ir.FloatType(), _INT32_LANES)
        for i, row_accumulators in zip(rows, accumulators, strict=True):
            for column, slot in zip(columns, row_accumulators, strict=True):
                products = builder.sitofp(builder.load(slot), float_vector)
                builder.store(products, emit_argument_pointer(5, [i, column], float_vector), align=4)

    return types.none(codes, types.intp, packed_codes, types.intp, corrections, out), emit
