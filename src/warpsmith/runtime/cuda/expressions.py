"""Integer expressions in C++, evaluated in Python.

A `.cu` file declares its launch in C++, so that C++ can use it. Reading that here lets a plan be made for
any size with no compiler, host or device.
"""

import operator
import re
from collections.abc import Callable
from typing import NamedTuple

Lookup = Callable[[str], int]

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|\d[\w\']*|[A-Za-z_]\w*(?:(?:\.|::)\w+)*|<<|>>|[<>=!]=|&&|\|\||\S')
_NUMBER = re.compile(r"(0[xX][0-9a-fA-F']+|[1-9][0-9']*|0)[uUlL]*")
INTEGER_TYPES = frozenset(("int", "unsigned", "long", "size_t", "int64_t", "uint32_t", "uint"))


class Expression(NamedTuple):
    value: Callable[[Lookup], int]
    names: tuple[str, ...] = ()  # those that it looks up


def _divide(left: int, right: int) -> int:
    """C++ rounds toward zero."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_LEVELS: tuple[dict[str, Callable[[int, int], int]], ...] = (  # from the loosest binding to the tightest
    {"||": operator.or_},
    {"&&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": operator.lshift, ">>": operator.rshift},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda left, right: left - right * _divide(left, right)},
)
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "ceil_div": lambda total, part: _divide(total + part - 1, part),
    "at_most": min,
    "at_least": max,
}


class Parser:
    """Raises SyntaxError for what is beyond it."""

    def __init__(self, text: str) -> None:
        self._tokens = _TOKEN.findall(text)[::-1]

    def peek(self, ahead: int = 0) -> str:
        return self._tokens[-1 - ahead] if ahead < len(self._tokens) else ""

    def take(self) -> str:
        if not self._tokens:
            raise SyntaxError("it ends too early")
        return self._tokens.pop()

    def accept(self, token: str) -> bool:
        return self.peek() == token and bool(self.take())

    def expect(self, *tokens: str) -> None:
        for token in tokens:
            if not self.accept(token):
                raise SyntaxError(f"expected {token!r}, found {self.peek() or 'the end'!r}")

    def expression(self) -> Expression:
        test = self._binary(0)
        if not self.accept("?"):
            return test
        yes = self.expression()
        self.expect(":")
        no = self.expression()
        return Expression(lambda look: (yes if test.value(look) else no).value(look), test.names + yes.names + no.names)

    def _binary(self, level: int) -> Expression:
        if level == len(_LEVELS):
            return self._unary()
        left = self._binary(level + 1)
        while self.peek() in _LEVELS[level]:
            symbol = self.take()
            left = _combine(symbol, _LEVELS[level][symbol], left, self._binary(level + 1))
        return left

    def _unary(self) -> Expression:
        if self.peek() in ("-", "!"):
            apply = operator.neg if self.take() == "-" else operator.not_
            operand = self._unary()
            return Expression(lambda look: int(apply(operand.value(look))), operand.names)
        if self.peek() == "(" and self.peek(1) in INTEGER_TYPES and self.peek(2) == ")":
            self.expect("(", self.peek(1), ")")  # a cast, which Python's integers have no need of
            return self._unary()
        if self.peek() in INTEGER_TYPES:
            self.take()
        if self.accept("("):
            inner = self.expression()
            self.expect(")")
            return inner
        return self._word(self.take())

    def _word(self, word: str) -> Expression:
        if number := _NUMBER.fullmatch(word):
            value = int(number[1].replace("'", ""), 0)
            return Expression(lambda _: value)
        if word in _FUNCTIONS:
            self.expect("(")
            left = self.expression()
            self.expect(",")
            right = self.expression()
            self.expect(")")
            return _combine(word, _FUNCTIONS[word], left, right)
        if word in ("sizeof", "same"):  # facts about types, which are looked up whole: "same<T,half>"
            word += "".join(self.take() for _ in range(3 if word == "sizeof" else 5))
        elif self.peek() == "(":
            raise SyntaxError(f"it calls {word}, and only {', '.join(_FUNCTIONS)} can be called")
        elif not word[0].isalpha() and word[0] != "_":
            raise SyntaxError(f"{word!r} is not part of an integer expression")
        return Expression(lambda look: look(word), (word,))


def parse(text: str) -> Expression:
    parser = Parser(text)
    expression = parser.expression()
    if parser.peek():
        raise SyntaxError(f"{parser.peek()!r} is not part of an integer expression")
    return expression


def _combine(symbol: str, apply: Callable[[int, int], int], left: Expression, right: Expression) -> Expression:
    def value(look: Lookup) -> int:
        first = left.value(look)
        if symbol in ("&&", "||"):
            return int(bool(first) if bool(first) == (symbol == "||") else bool(right.value(look)))
        return int(apply(first, right.value(look)))

    return Expression(value, left.names + right.names)
