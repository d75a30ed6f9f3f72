"""The two ways a command can stop early. Each message gives the place and the next step."""


class HarnessError(Exception):
    exit_code = 2


class BadInput(HarnessError):
    """A file or an option is wrong."""


class EngineError(HarnessError):
    """Darknet could not be built or run."""

    exit_code = 3
