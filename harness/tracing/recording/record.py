"""Watch a model's own forward pass through torch's dispatcher.

Whatever Python it runs, the operations that depend on the image come out in order. The same
recorder later hands over each layer's output, so the reference is the user's unedited code.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from harness.errors import BadInput, HarnessError
from harness.formats.layer import Shape, dims
from harness.torch_private import DispatchMode, named_arguments, returns_one_tensor
from harness.tracing.recording.call_site import call_site
from harness.tracing.recording.model import Model

# These take only a type or a shape from a tensor. A model that caches its grid calls them on its
# first run alone, so counting them would give the later operations other numbers from then on.
_CONSTANTS = {"new_full", "new_zeros", "new_ones", "new_empty"}
_CONSTANTS |= {"full_like", "zeros_like", "ones_like", "empty_like"}
_LONGEST_QUOTED_ERROR = 300  # in characters: a few lines, though torch's messages can fill pages


@dataclass(eq=False, repr=False)
class Op:
    """One call of an ATen operator on something that the image affects."""

    number: int  # its position in the forward pass, which is the same in every run
    name: str  # ATen's, without the underscore that ends an in-place form
    args: dict[str, Any] = field(default_factory=dict)  # with Values for what the image affects
    function: Any = None  # the operator; None if we made the Op up, as for the image
    module: str = ""  # the path of the module that called it
    source: str = ""  # the file and line of the call
    results: list["Value"] = field(default_factory=list)

    @property
    def inputs(self) -> list["Value"]:
        """The arguments that the image affects, including those in a list."""
        found = []
        for argument in self.args.values():
            items = argument if isinstance(argument, list) else [argument]
            found += [item for item in items if isinstance(item, Value)]
        return found

    def place(self) -> str:
        """Say where in the model it is, for a message."""
        module = self.module or "forward"
        return f"{module} ({self.source})" if self.source else module


@dataclass(eq=False)
class Value:
    """Stands for a tensor that the image affects. It holds none of the tensor's numbers."""

    op: Op  # that made it
    slot: int  # which of the operation's results
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32


@dataclass
class Trace:
    """One recorded forward pass."""

    image: Value
    ops: list[Op]
    returned: list[Value | None]  # None for a tensor that no traced operation made
    keys: dict[int, str]  # each tensor's key in the state dict, by its address
    norms: dict[str, Any]  # the modules that hold running statistics, by their path

    @property
    def outputs(self) -> list[Value]:
        return [value for value in self.returned if value]


class ModelFailure(BadInput):
    """The model's own code raised an error."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} Check the size and the channels that it is given.")
        self.what = what


Visitor = Callable[[Op, list[Tensor]], None]  # takes an operation and its results


def trace(model: Model, shape: Shape) -> Trace:
    """Record the model's forward pass on a blank image of this shape."""
    recorder = _Recorder(visit=None, shapes_only=True)
    parameter = next(model.module.parameters(), torch.zeros(0))
    image = torch.zeros(1, *shape, dtype=parameter.dtype, device=parameter.device)
    with recorder.following_modules(model.module):
        outputs = [recorder.traced(output) for output in _watch(model, image, recorder)]
    if not recorder.ops:
        raise BadInput("The model computes nothing from its input. Check the factory.")
    returned = [output if isinstance(output, Value) else None for output in outputs]
    traced_image = recorder.ops[0].inputs[0]
    keys = _keys_by_address(model.module)
    return Trace(traced_image, recorder.ops, returned, keys, _norms_by_path(model.module))


def run(model: Model, x: Tensor, visit: Visitor, skipped: Iterable[Op] = ()) -> list[Tensor]:
    """Run the model, call `visit` after each operation, and return the outputs.

    The operations in `skipped` give arbitrary values at no cost.
    """
    return _watch(model, x, _Recorder(visit, shapes_only=False, skipped=skipped))


def ancestry(values: list[Value], read: Callable[[Op], Op] = lambda op: op) -> Iterator[Value]:
    """Yield these values and all that they are computed from, with each Op seen through `read`."""
    seen = set(values)
    waiting = list(dict.fromkeys(values))
    while waiting:
        value = waiting.pop()
        yield value
        for operand in read(value.op).inputs:
            if operand not in seen:
                seen.add(operand)
                waiting.append(operand)


def _keys_by_address(module: nn.Module) -> dict[int, str]:
    """Return each tensor's key in the state dict. A shared tensor gets its first."""
    keys: dict[int, str] = {}
    for key, tensor in module.state_dict().items():
        if isinstance(tensor, Tensor):
            keys.setdefault(tensor.data_ptr(), key)
    return keys


def _norms_by_path(module: nn.Module) -> dict[str, Any]:
    return {
        path: part
        for path, part in module.named_modules()
        if isinstance(getattr(part, "running_mean", None), Tensor)
        and isinstance(getattr(part, "running_var", None), Tensor)
    }


def _watch(model: Model, image: Tensor, recorder: "_Recorder") -> list[Tensor]:
    """Run the model under the recorder, and turn its errors into a `ModelFailure`."""
    with torch.inference_mode(False):
        image = image.clone()
    recorder.values[image] = Value(Op(-1, "image"), 0, tuple(image.shape))
    try:
        with recorder, _NoInferenceMode(), redirect_stdout(sys.stderr):
            return model(image)
    except HarnessError:
        raise
    except Exception as error:
        module = recorder.module_stack[-1]
        where = f" in {module}" if module else ""
        reason = str(error)[:_LONGEST_QUOTED_ERROR].rstrip(".")
        raise ModelFailure(
            f"The model fails{where} on an input of {dims(image.shape)}: {type(error).__name__}: "
            f"{reason}."
        ) from error


class _Recorder(DispatchMode):
    """Makes an Op of each ATen call that reads the image, or anything computed from it."""

    def __init__(
        self, visit: Visitor | None, shapes_only: bool, skipped: Iterable[Op] = ()
    ) -> None:
        super().__init__()
        self.visit = visit
        self.shapes_only = shapes_only  # so convolutions need not be computed
        self.skipped = {op.number: op for op in skipped}
        self.ops: list[Op] = []
        self.module_stack = [""]  # the paths of the modules that are running
        self.values = WeakIdKeyDictionary()  # by tensor
        self.last_writes = WeakIdKeyDictionary()  # the last in-place result, by storage

    @contextmanager
    def following_modules(self, model: nn.Module) -> Iterator[None]:
        """Keep `module_stack` up to date, by hooks on all the model's parts."""

        def enter(path: str, *_: object) -> None:
            self.module_stack.append(path)

        def leave(*_: object) -> None:
            self.module_stack.pop()

        with ExitStack() as hooks:
            for path, part in model.named_modules():
                if not isinstance(part, torch.jit.ScriptModule):  # which takes no hooks
                    hooks.enter_context(part.register_forward_pre_hook(partial(enter, path)))
                    hooks.enter_context(part.register_forward_hook(leave))
            yield

    def traced(self, argument: Any) -> Any:
        """Return the argument, with a Value in place of each tensor that the image affects."""
        if isinstance(argument, list | tuple):
            return [self.traced(item) for item in argument]
        if not isinstance(argument, Tensor):
            return argument
        value = self.values.get(argument)
        write = self.last_writes.get(argument.untyped_storage())
        if write and (not value or value.op.number < write.op.number):
            value = _overwritten(value, write, tuple(argument.shape))
            self.values[argument] = value
        return value or argument

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        arguments = named_arguments(func, args, kwargs)
        traced_arguments = {key: self.traced(argument) for key, argument in arguments.items()}
        op = Op(len(self.ops), name.removesuffix("_"), traced_arguments, func)
        if not op.inputs or name in _CONSTANTS:
            return func(*args, **kwargs)

        if op.number in self.skipped and not _is_view(func):
            result = args[0] if _is_in_place(func) else _blank_results(self.skipped[op.number])
        elif self.shapes_only and name == "convolution":
            result = _convolution_for_its_shape(func, args)
        else:
            result = func(*args, **kwargs)
        self._record(op, result)
        return result

    def _record(self, op: Op, result: Any) -> None:
        """Add an operation to the trace, with a value for each tensor that it gave."""
        op.module = self.module_stack[-1]
        op.source = call_site()
        self.ops.append(op)
        items = result if isinstance(result, list | tuple) else [result]
        tensors = [item for item in items if isinstance(item, Tensor)]
        overwrites = _is_in_place(op.function) and torch.Tag.inplace_view not in op.function.tags
        for slot, tensor in enumerate(tensors):
            value = Value(op, slot, tuple(tensor.shape), tensor.stride(), tensor.dtype)
            op.results.append(value)
            self.values[tensor] = value
            if overwrites:
                self.last_writes[tensor.untyped_storage()] = value
        if self.visit:
            self.visit(op, tensors)


def _overwritten(old: Value | None, write: Value, shape: tuple[int, ...]) -> Value:
    """Return the Value of a tensor that was changed through a view, as by `y[..., :2] = xy`."""
    args = {"old": old, "new": write}
    op = Op(write.op.number, "writing into a slice", args, None, write.op.module, write.op.source)
    return Value(op, 0, shape)


def _is_in_place(function: Any) -> bool:
    return function.overloadpacket.__name__.endswith("_")


def _is_view(function: Any) -> bool:
    return function.is_view or torch.Tag.inplace_view in function.tags


def _convolution_for_its_shape(convolution: Any, args: Any) -> Tensor:
    """Return a tensor with the shape and layout of the convolution's result, cheaply if we can."""
    images, kernel, *others = args
    if not images.stride(-1) == kernel.stride(-1) == 1:
        return convolution(*args)  # an empty batch would lose the channels-last layout
    empty = convolution(images[:0], kernel, *others)
    return empty.new_zeros(len(images), *empty.shape[1:])


def _blank_results(op: Op) -> Tensor | tuple[Tensor, ...]:
    """Return tensors like those that the operation gave when traced, with arbitrary values."""
    blanks = []
    for value in op.results:
        blank = torch.empty_strided(value.shape, value.strides, dtype=value.dtype)
        if not blank.is_floating_point():  # it may be used as an index
            blank.zero_()
        blanks.append(blank)
    return blanks[0] if returns_one_tensor(op.function) else tuple(blanks)


class _NoInferenceMode(TorchFunctionMode):
    """Turns inference mode off, under which the dispatcher would show other, coarser operations."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.is_inference_mode_enabled():
            return func(*args, **kwargs)
        with torch.inference_mode(False), torch.no_grad():
            return func(*args, **kwargs)
