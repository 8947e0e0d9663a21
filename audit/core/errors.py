"""The failures that end an audit with a message and exit code 2."""


class AuditError(Exception):
    """An audit could not be carried out. The message names the cause and the remedy."""


class InputError(AuditError, ValueError):
    """A file, flag or argument cannot be used."""


class TargetError(AuditError):
    """The code under audit could not be loaded, or failed on the user's own data.

    The message holds the target's own error, or its own traceback for a script.
    """


class ResumableError(AuditError):
    """The target and the input were in order, but the cluster or the disk failed.

    As after Ctrl-C, the same command goes on from the saved work.
    """
