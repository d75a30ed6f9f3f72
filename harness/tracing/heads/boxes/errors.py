"""Why a model's output could not be read. `find_decoder` turns these into messages for the user."""


class Unreadable(Exception):
    """The output is not boxes in a layout that we know. The message says what is amiss."""


class Misordered(Exception):
    """The output is readable, but shows that the heads hold their entries in the wrong order."""

    def __init__(self, what: str, fix: str) -> None:
        super().__init__(what, fix)
        self.what = what  # completes "the model's heads hold the ..."
        self.fix = fix
