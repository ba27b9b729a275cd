"""Loads a pickle of plain data from an untrusted source.

`pickle.Unpickler` is not enough even with `find_class` closed: ten bytes can make it allocate
gigabytes for its memo, and a nested tuple as a key can make it hash for ever or overflow the stack.
Here nothing can name a class, keys are text, and the work is linear in the length.
"""

import pickle
import struct
from typing import Any

from ebbtide._replay.allocations import BadInputError, require_at_most

MAX_CONTAINERS = 16_000_000
# Pickle writes the items of a container 1,000 at a time.
_DEEPEST_STACK = 100_000
_STEPS_BETWEEN_CHECKS = 1 << 14
_WIDEST_INTEGER = 16

_U8, _U16, _U32 = struct.Struct("<B"), struct.Struct("<H"), struct.Struct("<I")
_LONG_BINGET, _BINGET, _MEMOIZE, _MARK = (
    pickle.LONG_BINGET + pickle.BINGET + pickle.MEMOIZE + pickle.MARK
)
_NUMBERS = {
    pickle.BININT1[0]: _U8,
    pickle.BININT2[0]: _U16,
    pickle.BININT[0]: struct.Struct("<i"),
    pickle.BINFLOAT[0]: struct.Struct(">d"),
}
_CONSTANTS = {
    pickle.NONE: None,
    pickle.NEWTRUE: True,
    pickle.NEWFALSE: False,
    pickle.EMPTY_TUPLE: (),
}
_TEXT_LENGTHS = {pickle.SHORT_BINUNICODE: _U8, pickle.BINUNICODE: _U32}
_MEMO_INDEXES = {pickle.BINPUT: _U8, pickle.LONG_BINPUT: _U32}
_SKIPPED_BYTES = {pickle.PROTO: 1, pickle.FRAME: 8}
_TUPLE_LENGTHS = {pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}
_NAMES_A_CLASS = {pickle.GLOBAL, pickle.STACK_GLOBAL, pickle.INST, pickle.OBJ, pickle.REDUCE}


def load_plain(data: bytes) -> object:
    """Loads dicts, lists, tuples, text, numbers, booleans and None, in protocols 2 to 5."""
    unpickler = _Unpickler(data)
    try:
        return unpickler.run()
    except (IndexError, TypeError, ValueError, struct.error):
        if unpickler.at + _U32.size * 2 >= len(data):
            raise BadInputError("the pickle is cut short; copy or dump it again") from None
        raise BadInputError(
            f"the pickle is damaged near byte {unpickler.at:,}; copy or dump it again"
        ) from None


class _Unpickler:
    def __init__(self, data: bytes) -> None:
        self.at = 0
        self._data = data
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: list[Any] = []
        self._containers = 0

    def run(self) -> object:
        while not self._run_some():
            require_at_most(len(self._stack) + len(self._marks), _DEEPEST_STACK, "open items")
            require_at_most(max(self._containers, len(self._memo)), MAX_CONTAINERS, "objects")
        (result,) = self._stack
        return result

    def _run_some(self) -> bool:
        """Runs a batch of instructions, and returns whether the pickle has ended.

        The commonest instructions are handled inline, for speed.
        """
        data, at, memo, push = self._data, self.at, self._memo, self._stack.append
        read_u32 = _U32.unpack_from
        try:
            for _ in range(_STEPS_BETWEEN_CHECKS):
                code = data[at]
                at += 1
                if code == _LONG_BINGET:
                    push(memo[read_u32(data, at)[0]])
                    at += 4
                elif code == _BINGET:
                    push(memo[data[at]])
                    at += 1
                elif code == _MEMOIZE:
                    memo.append(self._stack[-1])
                elif code == _MARK:
                    self._marks.append(len(self._stack))
                elif layout := _NUMBERS.get(code):
                    push(layout.unpack_from(data, at)[0])
                    at += layout.size
                elif (instruction := data[at - 1 : at]) == pickle.STOP:
                    return True
                else:
                    self.at = at
                    try:
                        self._execute(instruction)
                    finally:
                        at = self.at
            return False
        finally:
            self.at = at

    def _execute(self, code: bytes) -> None:
        stack = self._stack
        if code == pickle.LONG1:
            digits = self._take(self._number(_U8))
            if len(digits) > _WIDEST_INTEGER:
                raise ValueError
            stack.append(int.from_bytes(digits, "little", signed=True))
        elif code in (pickle.EMPTY_DICT, pickle.EMPTY_LIST):
            self._open({} if code == pickle.EMPTY_DICT else [])
        elif code in (pickle.SETITEMS, pickle.SETITEM):
            items = self._pop_marked() if code == pickle.SETITEMS else self._pop(2)
            keys = items[::2]
            if set(map(type, keys)) - {str}:
                raise self._refusal("a key that is not text")
            dict.update(stack[-1], zip(keys, items[1::2], strict=True))
        elif code in (pickle.APPENDS, pickle.APPEND):
            items = self._pop_marked() if code == pickle.APPENDS else self._pop(1)
            list.extend(stack[-1], items)
        elif code in _TEXT_LENGTHS:
            text = self._take(self._number(_TEXT_LENGTHS[code]))
            stack.append(text.decode(errors="surrogatepass"))
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code in _TUPLE_LENGTHS:
            self._open(tuple(self._pop(_TUPLE_LENGTHS[code])))
        elif code == pickle.TUPLE:
            self._open(tuple(self._pop_marked()))
        elif code in _MEMO_INDEXES:
            if self._number(_MEMO_INDEXES[code]) != len(self._memo):
                raise ValueError
            self._memo.append(stack[-1])
        elif code in _SKIPPED_BYTES:
            self._take(_SKIPPED_BYTES[code])
        elif code in _NAMES_A_CLASS:
            raise self._refusal("a class or a function, which is never loaded")
        else:
            raise self._refusal(f"the pickle instruction {code[0]:#04x}")

    def _refusal(self, what: str) -> BadInputError:
        return BadInputError(
            f"byte {self.at - 1:,} has {what}; a memory snapshot is plain data, "
            "as torch.cuda.memory._dump_snapshot writes it"
        )

    def _open(self, container: object) -> None:
        self._containers += 1
        self._stack.append(container)

    def _take(self, count: int) -> bytes:
        self.at += count
        if self.at > len(self._data):
            raise IndexError
        return self._data[self.at - count : self.at]

    def _number(self, layout: struct.Struct) -> int:
        return int.from_bytes(self._take(layout.size), "little")

    def _pop(self, count: int) -> list[Any]:
        if not 0 <= count <= len(self._stack):
            raise IndexError
        start = len(self._stack) - count
        items = self._stack[start:]
        del self._stack[start:]
        return items

    def _pop_marked(self) -> list[Any]:
        return self._pop(len(self._stack) - self._marks.pop())
