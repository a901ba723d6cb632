"""The loop language, in which every op's arithmetic is written. See `docs/loops.md`."""

from reprokit.loops.arithmetic import (
    absolute, ceil, clip, copysign, floor, floor_divide, fma, fmod, isinf, isnan, maximum, minimum, equal, not_equal,
    remainder, rint, sign, sqrt, trunc, truncate_divide,
)
from reprokit.loops.definitions import LoopOp, define
from reprokit.loops.exponential import (
    arccosh, arcsinh, arctanh, cosh, erf, exp, expm1, log, log1p, log2, log10, power, sigmoid, sinh, tanh,
)
from reprokit.loops.expressions import Cast, Expr, Select, Var, bitcast, constant
from reprokit.loops.reducers import all, any, argmax, argmin, max, min, product, sum
from reprokit.loops.reductions import contract, highest, lowest, reduce_axis, reducer
from reprokit.loops.statements import Block, For, If, Local, Store, execute, for_each
from reprokit.loops.tensors import Buffer, Constant, Placeholder, Tensor, compute, elementwise
from reprokit.loops.trigonometry import arccos, arcsin, arctan, arctan2, cos, sin, tan

__all__ = ['Block', 'Buffer', 'Cast', 'Constant', 'Expr', 'For', 'If', 'Local', 'LoopOp', 'Placeholder', 'Select', 'Store', 'Tensor', 'Var', 'absolute', 'all', 'any', 'arccos', 'arccosh', 'arcsin', 'arcsinh', 'arctan', 'arctan2', 'arctanh', 'argmax', 'argmin', 'bitcast', 'ceil', 'clip', 'compute', 'constant', 'contract', 'copysign', 'cos', 'cosh', 'define', 'elementwise', 'equal', 'erf', 'execute', 'exp', 'expm1', 'floor', 'floor_divide', 'fma', 'fmod', 'for_each', 'highest', 'isinf', 'isnan', 'log', 'log10', 'log1p', 'log2', 'lowest', 'max', 'maximum', 'min', 'minimum', 'not_equal', 'power', 'product', 'reduce_axis', 'reducer', 'remainder', 'rint', 'sigmoid', 'sign', 'sin', 'sinh', 'sqrt', 'sum', 'tan', 'tanh', 'trunc', 'truncate_divide']
