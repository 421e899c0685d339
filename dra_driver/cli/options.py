"""The options that several commands share, spelled as kubectl spells them."""

import re
from enum import StrEnum
from typing import Annotated

from typer import Option

from dra_driver.cli import completion


class Format(StrEnum):
    text = "text"
    json = "json"


Kubeconfig = Annotated[str | None, Option(help="Defaults to the pod's service account, or to $KUBECONFIG.")]
Context = Annotated[str | None, Option(help="The kubeconfig's context.", autocompletion=completion.contexts)]
Namespace = Annotated[
    str | None,
    Option("--namespace", "-n", help="Defaults to the context's.", autocompletion=completion.namespaces),
]
AllNamespaces = Annotated[bool, Option("--all-namespaces", "-A", help="Every namespace.")]
Output = Annotated[Format, Option("--output", "-o", help="The format.")]
Files = Annotated[
    list[str] | None,
    Option("--filename", "-f", metavar="PATH", help="A file, a folder, or - for standard input."),
]
Port = Annotated[int, Option(min=0, max=65535, help="Serves /healthz, /readyz and /metrics; 0 for none.")]


def respelled(words: list[str]) -> list[str]:
    """kubectl also takes `-o=json`, and its shared options before the command's name."""
    leading: list[str] = []
    while words and (
        option := re.match(r"(-[no]|--(?:namespace|output|context|kubeconfig)\b)(.*)", words[0])
    ):
        taken = 1 if option[2] else 2
        leading, words = leading + words[:taken], words[taken:]
    if words[:1] in (["exec"], ["sandbox"]):  # the rest may be another program's
        return leading + words
    joined = words[:1] + leading + words[1:]
    return [part for word in joined for part in (word.split("=", 1) if re.match("-[nof]=", word) else [word])]
