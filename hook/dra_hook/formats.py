"""The share files' layout, read from the header that the hook is compiled with."""

import re
from pathlib import Path
from typing import Any

from cffi import FFI

ffi = FFI()
ffi.cdef(re.sub(r"(?m)^#(pragma|include).*$", "", Path(__file__).with_name("formats.h").read_text()))
constants: Any = ffi.dlopen(None)


def decode(struct: str, data: bytes) -> Any:
    """Missing bytes read as zero."""
    value = ffi.new(f"struct {struct} *")
    content = ffi.buffer(value)
    content[:] = data[: len(content)].ljust(len(content), b"\0")
    return value


def encode(struct: str, **fields: object) -> bytes:
    return bytes(ffi.buffer(ffi.new(f"struct {struct} *", fields)))


def text(characters: Any) -> str:
    """Safe to show, whatever a tenant put there."""
    decoded = bytes(ffi.buffer(characters)).partition(b"\0")[0].decode(errors="replace")
    if decoded.isprintable():
        return decoded
    return "".join(character if character.isprintable() else "?" for character in decoded)
