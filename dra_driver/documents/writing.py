"""Writes values as YAML that fits into a user's document. PyYAML's fast writer can't indent sequences."""

import json
import re
from typing import Any

_PLAIN = re.compile(
    r"(?!(y|n|yes|no|on|off|true|false|null)$)([a-z][\w./-]*|\d+[KMGT]i)", re.IGNORECASE | re.ASCII
)


def flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    if isinstance(value, str) and _PLAIN.fullmatch(value):
        return value
    if isinstance(value, str) and '"' in value and "'" not in value and value.isprintable():
        return f"'{value}'"
    return json.dumps(value, ensure_ascii=isinstance(value, str) and not value.isprintable())


def block(value: Any, indents_sequences: bool) -> list[str]:
    if not value or not isinstance(value, dict | list):
        return [flow(value)]
    if isinstance(value, list):
        items = (block(one, indents_sequences) for one in value)
        return [f"{' ' if number else '-'} {line}" for item in items for number, line in enumerate(item)]
    lines = []
    for key, one in value.items():
        if one and isinstance(one, dict | list):
            indent = "  " if indents_sequences or isinstance(one, dict) else ""
            lines += [f"{flow(key)}:", *(indent + line for line in block(one, indents_sequences))]
        else:
            lines.append(f"{flow(key)}: {flow(one)}")
    return lines
