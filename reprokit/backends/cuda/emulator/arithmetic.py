"""What PTX's arithmetic instructions compute, as the PTX ISA defines them, in LLVM IR on the bits of registers."""

from __future__ import annotations

from collections.abc import Callable

from reprokit.backends.llvm_writer import Operand, Writer, number, suffix

Read = Callable[[int, str], Operand]
"""Gives a source operand, by its position, as the bits of a PTX type."""
_FLOATS = {"f32": "float", "f64": "double"}
_ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_ORDERED = {"eq": "oeq", "ne": "one", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge", "num": "ord", "nan": "uno"}
_FLOAT_COMPARISONS = _ORDERED | {f"{name}u": f"u{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_UNSIGNED_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


class NotModelled(Exception):
    pass


def bits_in(kind: str) -> int:
    if kind != "pred" and not (kind[0] in "bsu" and kind[1:] in ("8", "16", "32", "64")) and kind not in _FLOATS:
        raise NotModelled
    return 1 if kind == "pred" else int(kind[1:])


class Arithmetic(Writer):
    def compute(self, name: str, modifiers: list[str], read: Read) -> Operand:
        *options, kind = modifiers
        if name == "cvt":
            return self._convert_value(options[:-1], options[-1], kind, read(0, kind))
        if name == "setp" and len(options) == 1:
            return self._compare(options[0], kind, read(0, kind), read(1, kind))
        if name == "selp" and not options:
            return self.select(read(2, "pred"), read(0, kind), read(1, kind))
        if name in ("dp2a", "dp4a") and options[:-1] in ([[]] if name == "dp4a" else [["lo"], ["hi"]]):
            return self._dot_product(int(name[2]), options[0] == "hi", options[-1], kind, read)
        if kind in _FLOATS:
            return self._float(name, options, kind, read)
        return self._integer(name, options, kind, read)

    def _as_float(self, bits: Operand) -> Operand:
        return self.convert("bitcast", bits, _FLOATS[f"f{bits.element[1:]}"])

    def _result(self, value: Operand) -> Operand:
        """A GPU's NaN is not the host's. Using another pattern here exposes any kernel that lets one leak."""
        width = 32 if value.element == "float" else 64
        nan = number((1 << width - 1) - 1 if width == 32 else -1 << 51, f"i{width}")
        return self.select(self.binary("fcmp uno", value, value), nan, self.convert("bitcast", value, nan.element))

    def _intrinsic(self, name: str, *operands: Operand) -> Operand:
        return self.call(f"llvm.{name}.{suffix(operands[0].element)}", operands[0].element, 0, *operands)

    def _float(self, name: str, options: list[str], kind: str, read: Read) -> Operand:
        def operands(count: int) -> list[Operand]:
            return [self._as_float(read(position, kind)) for position in range(count)]

        match name, options:
            case "add" | "sub" | "mul" | "div", ["rn"]:
                result = self.binary(f"f{name}", *operands(2))
            case "rcp", ["rn"]:
                result = self.binary("fdiv", Operand("1.0", _FLOATS[kind]), *operands(1))
            case "sqrt" | "fma", ["rn"]:
                result = self._intrinsic(name, *operands(3 if name == "fma" else 1))
            case "neg", []:
                result = self.let(f"fneg {operands(1)[0]}", _FLOATS[kind])
            case "abs", []:
                result = self._intrinsic("fabs", *operands(1))
            case "min" | "max", []:
                result = self._intrinsic(f"{name}imumnum", *operands(2))
            case _:
                raise NotModelled
        return self._result(result)

    def _compare(self, relation: str, kind: str, left: Operand, right: Operand) -> Operand:
        if kind in _FLOATS and relation in _FLOAT_COMPARISONS:
            return self.binary(f"fcmp {_FLOAT_COMPARISONS[relation]}", self._as_float(left), self._as_float(right))
        relation = _UNSIGNED_COMPARISONS.get(relation, relation) if kind[0] == "u" else relation
        if kind in _FLOATS or relation not in ("eq", "ne", "lt", "le", "gt", "ge"):
            raise NotModelled
        return self.binary(f"icmp {'' if relation in ('eq', 'ne') else kind[0]}{relation}", left, right)

    def _convert_value(self, options: list[str], target: str, source: str, value: Operand) -> Operand:
        integer, rounding = f"i{bits_in(target)}", _ROUNDINGS.get(options[0]) if len(options) == 1 else None
        if source not in _FLOATS:
            if target not in _FLOATS and not options:
                return self.resize(value, integer, source[0] == "s")
            if target in _FLOATS and options == ["rn"]:
                return self._result(self.convert(f"{source[0]}itofp", value, _FLOATS[target]))
        elif rounding and (target == source or target not in _FLOATS):
            rounded = self._intrinsic(rounding, self._as_float(value))
            if target == source:
                return self._result(rounded)
            saturated = self.call(f"llvm.fpto{target[0]}i.sat.{integer}.{source}", integer, 0, rounded)
            nan = 1 << bits_in(target) - 1 if "64" in source + target else 0
            return self.select(self.binary("fcmp uno", rounded, rounded), number(nan, integer), saturated)
        elif (target, options) in (("f64", []), ("f32", ["rn"])) and target != source:
            return self._result(
                self.convert("fpext" if target == "f64" else "fptrunc", self._as_float(value), _FLOATS[target])
            )
        raise NotModelled

    def _integer(self, name: str, options: list[str], kind: str, read: Read) -> Operand:
        width, signed = bits_in(kind), kind[0] == "s"
        sign, first = "s" if signed else "u", read(0, kind)
        match name, options:
            case "add" | "sub" | "and" | "or" | "xor", []:
                return self.binary(name, first, read(1, kind))
            case "not", []:
                return self.binary("xor", first, -1)
            case "neg", []:
                return self.binary("sub", number(0, first.element), first)
            case "abs", []:
                return self.select(
                    self.binary("icmp slt", first, 0), self.binary("sub", number(0, first.element), first), first
                )
            case "min" | "max", []:
                return self._intrinsic(sign + name, first, read(1, kind))
            case "mul" | "mad", ["lo" | "hi" | "wide" as part]:
                product = self.binary("mul", *(self.resize(x, f"i{2 * width}", signed) for x in (first, read(1, kind))))
                if part != "wide":
                    product = self.resize(self.binary("lshr", product, width * (part == "hi")), first.element)
                return product if name == "mul" else self.binary("add", product, read(2, f"b{product.element[1:]}"))
            case "div" | "rem", []:
                return self._divide(sign + name, first, read(1, kind))
            case "shl" | "shr", []:
                return self._shift("shl" if name == "shl" else "ashr" if signed else "lshr", first, read(1, "u32"))
            case "bfe", []:
                return self._extract_field(first, signed, *(self.binary("and", read(p, "u32"), 255) for p in (1, 2)))
            case "bfi", []:
                start, length = (self.binary("and", read(position, "u32"), 255) for position in (2, 3))
                mask = self._shift("shl", self._low_bits(first.element, length), start)
                kept = self.binary("and", read(1, kind), self.binary("xor", mask, -1))
                return self.binary("or", kept, self.binary("and", self._shift("shl", first, start), mask))
            case "shf", ["l" | "r" as direction, "wrap"]:
                return self._intrinsic(f"fsh{direction}", read(1, kind), first, read(2, "u32"))
            case "prmt", []:
                return self._permute(first, read(1, kind), read(2, kind))
        raise NotModelled

    def _dot_product(self, count: int, is_high: bool, left: str, right: str, read: Read) -> Operand:
        """The halves or bytes of the first operand, times bytes of the second, added to the third."""

        def part(position: int, kind: str, width: int, place: int) -> Operand:
            return self.resize(
                self.resize(self.binary("lshr", read(position, kind), width * place), f"i{width}"),
                "i32",
                kind[0] == "s",
            )

        total = read(2, "b32")
        for place in range(count):
            product = self.binary("mul", part(0, left, 32 // count, place), part(1, right, 8, place + 2 * is_high))
            total = self.binary("add", total, product)
        return total

    def _divide(self, instruction: str, left: Operand, right: Operand) -> Operand:
        """A GPU does not trap: it gives some value for a zero divisor, and wraps for MIN / -1."""
        is_zero = traps = self.binary("icmp eq", right, 0)
        if instruction[0] == "s":
            is_least = self.binary("icmp eq", left, -(1 << int(left.element[1:]) - 1))
            traps = self.binary("or", is_zero, self.binary("and", is_least, self.binary("icmp eq", right, -1)))
        result = self.binary(instruction, left, self.select(traps, number(1, left.element), right))
        return self.select(is_zero, number(-1, left.element), result)

    def _shift(self, instruction: str, value: Operand, count: Operand) -> Operand:
        """Counts past the width are clamped to it."""
        width = int(value.element[1:])
        shifted = self.binary(
            instruction,
            value,
            self.resize(self._intrinsic("umin", count, number(width - 1, "i32")), value.element, False),
        )
        if instruction == "ashr":
            return shifted
        return self.select(self.binary("icmp ult", count, width), shifted, number(0, value.element))

    def _low_bits(self, element: str, count: Operand) -> Operand:
        return self.binary("xor", self._shift("shl", number(-1, element), count), -1)

    def _extract_field(self, value: Operand, signed: bool, start: Operand, length: Operand) -> Operand:
        mask = self._low_bits(value.element, length)
        found = self.binary("and", self._shift("ashr" if signed else "lshr", value, start), mask)
        if not signed:
            return found
        top = self.binary("xor", mask, self.binary("lshr", mask, 1))
        return self.binary("sub", self.binary("xor", found, top), top)

    def _permute(self, low: Operand, high: Operand, selectors: Operand) -> Operand:
        pool = self.binary(
            "or", self.resize(low, "i64", False), self.binary("shl", self.resize(high, "i64", False), 32)
        )
        result = number(0, "i32")
        for place in range(4):
            selector = self.resize(self.binary("lshr", selectors, 4 * place), "i64", False)
            byte = self.resize(self.binary("lshr", pool, self.binary("mul", self.binary("and", selector, 7), 8)), "i8")
            byte = self.select(
                self.binary("icmp ne", self.binary("and", selector, 8), 0), self.binary("ashr", byte, 7), byte
            )
            result = self.binary("or", result, self.binary("shl", self.resize(byte, "i32", False), 8 * place))
        return result
