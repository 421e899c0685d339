"""Results go to standard output and messages to standard error, as kubectl has it."""

from rich.console import Console

# Users' text stays text: no markup, no highlighting, and no wrapping that would break a copied command.
results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
messages = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
