"""The error with which a command gives up."""

RIGHTS_FIX = "ask a cluster administrator for that RBAC permission, or use another --context"


class Failure(Exception):
    """Ends the command with exit code 1. Each argument is printed as one line: a cause, then its fix."""
