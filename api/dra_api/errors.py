"""The one exception that the command line shows without a traceback."""


class AliquotError(Exception):
    """A fault that a user or operator can mend. The message names the cause and the fix."""
