"""Tell from a checkpoint's keys which code bases may have trained it."""

from collections.abc import Collection

from harness.checkpoint.load import plain_key
from harness.checkpoint.units import natural, numbers
from harness.sources.records.activation_evidence import was_applied
from harness.sources.records.code_bases.description import CodeBase, has_pattern
from harness.sources.records.code_bases.known import CODE_BASES
from harness.sources.records.code_bases.yolov3_archive import CONVERTED, NAMED_CONV
from harness.sources.source import Source


def fitting(keys: Collection[str], entries: dict[object, object]) -> list[CodeBase]:
    """Return the code bases that write these keys, beside these entries at the top of the file."""
    lines = "\n".join(keys)
    found = [base for base in CODE_BASES if _writes_keys(base, lines)]
    told = [base for base in found if base.telltale_entry and base.telltale_entry in entries]
    if told:
        return told
    if _is_converted(entries) and has_pattern(lines, NAMED_CONV):
        return [CONVERTED]
    is_as_training_wrote_it = "epoch" in entries or "best_fitness" in entries
    if is_as_training_wrote_it:  # so a telltale entry would still be there
        return [base for base in found if not base.telltale_entry]
    return found


def _writes_keys(base: CodeBase, lines: str) -> bool:
    if not all(has_pattern(lines, pattern) for pattern in base.key_patterns):
        return False
    return not any(has_pattern(lines, pattern) for pattern in base.absent_patterns)


def _is_converted(entries: dict[object, object]) -> bool:
    """Whether these are the entries that the archive's converter writes for darknet's weights."""
    epoch = entries.get("epoch")
    has_no_fitness = "best_fitness" in entries and entries["best_fitness"] is None
    return isinstance(epoch, int) and epoch == -1 and has_no_fitness


def recognise(source: Source) -> list[CodeBase]:
    """Return every code base that may have trained this source, the likeliest first."""
    keys = list(source.checkpoint.tensors) if source.checkpoint else []
    if source.binding:
        keys += map(plain_key, source.binding.model.module.state_dict())
    found = fitting(keys, source.checkpoint.top if source.checkpoint else {})
    used = {layer.options.get("activation") for layer in source.net.weighted}
    for activation in sorted(filter(None, used)):
        found = _narrowed(found, source, activation)
    return found


def _narrowed(bases: list[CodeBase], source: Source, activation: str) -> list[CodeBase]:
    """Where only some versions know an activation, keep those that the statistics agree with."""
    knowing = [base for base in bases if base.reader and activation in base.reader.activations]
    others = [base for base in bases if base not in knowing]
    if not knowing or not others:
        return bases
    applied = was_applied(source.net, source.params, activation)
    if applied is None:
        return bases
    return knowing if applied else others


def joined_names(bases: list[CodeBase]) -> str:
    """Return such as "A or B", with each code base named once and without its period."""
    return " or ".join(dict.fromkeys(base.name for base in bases))


def declaring_in_order(source: Source) -> str:
    """Name the code base whose order of modules confirms a mapping by order, or return "".

    That holds only while the file still has the order in which the code base wrote it.
    """
    bases = recognise(source)
    if not source.checkpoint or not bases or not all(base.declares_in_order for base in bases):
        return ""
    mapped = [source.params[index].key for index in sorted(source.params)]
    wanted = set(mapped)
    in_the_file = [key for key in source.checkpoint.tensors if key in wanted]
    if mapped != in_the_file or not _count_up(mapped):
        return ""
    return joined_names(bases)


def _count_up(keys: list[str]) -> bool:
    """Whether keys that differ only in their numbers ascend. If not, the file was rearranged."""
    last_numbers: dict[tuple[str, ...], list[int]] = {}
    for key in keys:
        without_numbers = tuple(natural(key)[::2])
        if last_numbers.get(without_numbers, []) > numbers(key):
            return False
        last_numbers[without_numbers] = numbers(key)
    return True


def possible_epsilons(source: Source) -> tuple[tuple[float, ...], str]:
    """Return the epsilons of the recognised code bases, the likeliest first, and their names."""
    bases = recognise(source)
    return tuple(dict.fromkeys(base.eps for base in bases)), joined_names(bases)
