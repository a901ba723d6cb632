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
