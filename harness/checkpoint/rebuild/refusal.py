"""How a rebuild stops, and what takes the place of anything in a model that is not data."""

from typing import Any, NoReturn

from harness.errors import BadInput

USE_A_FACTORY = "Build the model yourself, and pass --model MODULE:FACTORY."


class CannotRebuild(BadInput):
    """The pickled model cannot be run. Its tensors can still be used, with a cfg or --model."""


class Withheld:
    """Stands for a function, a class or a foreign object that a module kept as an attribute.

    Most are left over from training, such as a loss. If `forward` does use one, it must not go on
    as if the attribute were empty.
    """

    def __init__(self, message: str) -> None:
        self._message = message

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise CannotRebuild(self._message)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as `copy` and NumPy ask of any object
            raise AttributeError(name)
        self._refuse()

    __call__ = __bool__ = __eq__ = __getitem__ = __iter__ = __len__ = __str__ = _refuse
    __hash__ = object.__hash__
