"""Watch a model's own forward pass through torch's dispatcher.

Whatever Python it runs, the operations that depend on the image come out in order. The same
watcher later hands over each layer's output, so the reference is the user's unedited code.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from harness.errors import BadInput, HarnessError
from harness.formats.layer import Shape, dims
from harness.tracing.recording.model import Model

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))

# These take only a type or a shape from a tensor. A model that caches its grid calls them on its
# first run alone, so counting them would give the later operations other numbers from then on.
_CONSTANTS = {"new_full", "new_zeros", "new_ones", "new_empty"}
_CONSTANTS |= {"full_like", "zeros_like", "ones_like", "empty_like"}


@dataclass(eq=False, repr=False)
class Op:
    number: int
    name: str  # ATen's, without the mark of an in-place form
    args: dict[str, Any] = field(default_factory=dict)  # with Values for what the image affects
    function: Any = None
    module: str = ""
    source: str = ""
    results: list["Value"] = field(default_factory=list)

    @property
    def inputs(self) -> list["Value"]:
        items = (x for arg in self.args.values() for x in (arg if isinstance(arg, list) else [arg]))
        return [item for item in items if isinstance(item, Value)]

    def place(self) -> str:
        return (self.module or "forward") + f" ({self.source})" * bool(self.source)


@dataclass(eq=False)
class Value:
    op: Op
    slot: int  # which of the operation's results
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32


@dataclass
class Trace:
    image: Value
    ops: list[Op]
    returned: list[Value | None]  # None for a tensor that no traced operation made
    keys: dict[int, str]  # each tensor's key in the state dict, by its address

    @property
    def outputs(self) -> list[Value]:
        return [value for value in self.returned if value]


class ModelFailure(BadInput):
    """The model's own code raised an error."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} Check the size and the channels that it is given.")
        self.what = what


Visitor = Callable[[Op, list[Tensor]], None]


class _Recorder(TorchDispatchMode):
    def __init__(self, visit: Visitor | None, dry: bool, skipped: Iterable[Op] = ()) -> None:
        super().__init__()
        self.visit = visit
        self.dry = dry
        self.skipped = {op.number: op for op in skipped}
        self.ops: list[Op] = []
        self.path = [""]
        self.values = WeakIdKeyDictionary()  # by tensor
        self.writes = WeakIdKeyDictionary()  # the last in-place result, by storage

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def value(self, thing: Any) -> Any:
        if isinstance(thing, list | tuple):
            return [self.value(item) for item in thing]
        if not isinstance(thing, Tensor):
            return thing
        known, write = self.values.get(thing), self.writes.get(thing.untyped_storage())
        if write and (not known or known.op.number < write.op.number):
            args, last = {"old": known, "new": write}, write.op
            op = Op(last.number, "writing into a slice", args, None, last.module, last.source)
            known = self.values[thing] = Value(op, 0, tuple(thing.shape))
        return known or thing

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, func._schema
        named = {a.name: a.default_value for a in schema.arguments}
        named |= dict(zip(named, args, strict=False)) | kwargs
        name = func.overloadpacket.__name__
        op = Op(len(self.ops), name.removesuffix("_"), {k: self.value(v) for k, v in named.items()})
        if not op.inputs or name in _CONSTANTS:
            return func(*args, **kwargs)
        if op.number in self.skipped and not _is_view(func):
            result = args[0] if name.endswith("_") else _blank_results(self.skipped[op.number])
        # An empty batch gives the shape for nothing, though not the channels-last layout.
        elif self.dry and name == "convolution" and args[0].stride(-1) == args[1].stride(-1) == 1:
            empty = func(args[0][:0], *args[1:])
            result = empty.new_zeros(len(args[0]), *empty.shape[1:])
        else:
            result = func(*args, **kwargs)
        op.function, op.module, op.source = func, self.path[-1], _source_line()
        self.ops.append(op)
        results = [
            r
            for r in (result if isinstance(result, list | tuple) else [result])
            if isinstance(r, Tensor)
        ]
        for slot, tensor in enumerate(results):
            op.results.append(Value(op, slot, tuple(tensor.shape), tensor.stride(), tensor.dtype))
            self.values[tensor] = op.results[-1]
            if name.endswith("_") and torch.Tag.inplace_view not in func.tags:
                self.writes[tensor.untyped_storage()] = self.values[tensor]
        if self.visit:
            self.visit(op, results)
        return result


def _is_view(function: Any) -> bool:
    return function.is_view or torch.Tag.inplace_view in function.tags


def _blank_results(op: Op) -> Tensor | tuple[Tensor, ...]:
    """Tensors like those that the operation gave when it was traced, with arbitrary values."""
    blanks = [torch.empty_strided(v.shape, v.strides, dtype=v.dtype) for v in op.results]
    for blank in blanks:
        if not blank.is_floating_point():  # it may be used as an index
            blank.zero_()
    returns = op.function._schema.returns
    is_single = len(returns) == 1 and isinstance(returns[0].type, torch.TensorType)
    return blanks[0] if is_single else tuple(blanks)


class _NoInferenceMode(TorchFunctionMode):
    """Under inference mode the dispatcher would show other, coarser operations."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.is_inference_mode_enabled():
            return func(*args, **kwargs or {})
        with torch.inference_mode(False), torch.no_grad():
            return func(*args, **kwargs or {})


def _source_line() -> str:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        if frame.f_code is Model.__call__.__code__:
            return ""  # the model is made of torch's own modules alone
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}" if frame else ""


def watch(model: Model, x: Tensor, recorder: _Recorder) -> list[Tensor]:
    with torch.inference_mode(False):
        x = x.clone()
    recorder.values[x] = Value(Op(-1, "image"), 0, tuple(x.shape))
    try:
        with recorder, _NoInferenceMode(), redirect_stdout(sys.stderr):
            return model(x)
    except HarnessError:
        raise
    except Exception as error:
        where = f" in {recorder.path[-1]}" if recorder.path[-1] else ""
        raise ModelFailure(
            f"The model fails{where} on an input of {dims(x.shape)}: {type(error).__name__}: "
            f"{str(error)[:300].rstrip('.')}."
        ) from error


def run(model: Model, x: Tensor, visit: Visitor, skipped: Iterable[Op] = ()) -> list[Tensor]:
    """Call `visit` after each operation. Those in `skipped` give arbitrary values at no cost."""
    return watch(model, x, _Recorder(visit, dry=False, skipped=skipped))


def trace(model: Model, shape: Shape) -> Trace:
    recorder = _Recorder(None, dry=True)
    like = next(model.module.parameters(), torch.zeros(0))
    x = torch.zeros(1, *shape, dtype=like.dtype, device=like.device)
    with ExitStack() as hooks:
        for name, part in model.module.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):
                enter = part.register_forward_pre_hook(lambda *_, n=name: recorder.path.append(n))
                leave = part.register_forward_hook(lambda *_: recorder.path.__delitem__(-1))
                hooks.callback(enter.remove)
                hooks.callback(leave.remove)
        outputs = [recorder.value(y) for y in watch(model, x, recorder)]
    if not recorder.ops:
        raise BadInput("The model computes nothing from its input. Check the factory.")
    state: Mapping[str, Tensor] = model.module.state_dict()
    keys = {t.data_ptr(): key for key, t in reversed(list(state.items())) if isinstance(t, Tensor)}
    returned = [y if isinstance(y, Value) else None for y in outputs]
    return Trace(recorder.ops[0].inputs[0], recorder.ops, returned, keys)


def ancestry(values: list[Value], read: Callable[[Op], Op] = lambda op: op) -> Iterator[Value]:
    """These values and all that they are computed from."""
    seen, todo = set(values), list(dict.fromkeys(values))
    while todo:
        yield (value := todo.pop())
        fresh = [source for source in dict.fromkeys(read(value.op).inputs) if source not in seen]
        seen.update(fresh)
        todo += fresh
