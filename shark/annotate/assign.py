"""Giving each matmul its entry of a config. No entry is dropped in silence."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shark.annotate.config import Config, Entry
from shark.errors import ConfigError, ConfigWarning
from shark.graph.matmuls import Matmul, MatmulShape
from shark.targets import CpuTarget, Target


@dataclass(frozen=True)
class Choice:
    number: int  # the entry's place in `options`
    entry: Entry
    foreign: bool  # tuned on another architecture

    def error(self, field: str, problem: str) -> ConfigError:
        return ConfigError(f"Config entry options[{self.number}].{field}: {problem}")


def check_device(config: Config, target: Target) -> None:
    """What can be refused before the model is read."""
    is_cpu = target.device == "cpu"
    if config.target.device and (config.target.device == "cpu") != is_cpu:
        raise ConfigError(
            f"The config's target.device is {config.target.device!r}, and the device is {target.device!r}. "
            "Use a config for this kind of device."
        )
    for number, entry in enumerate(config.options):
        choice = Choice(number, entry, foreign=False)
        if (entry.pipeline == "CPU") != is_cpu:
            raise choice.error(
                "pipeline",
                f"{entry.pipeline} does not run on the device {target.device!r}. Use a config for it.",
            )
        for field, length in (("work_group_tile_sizes", 4), ("vector_tile_sizes", 3)):
            if any(size != 1 for size in (getattr(entry, field) or [])[:-length]):
                raise choice.error(field, f"has more than {length} sizes, so the first must be 1.")
        if is_cpu and any(size != 1 for size in entry.work_group_sizes or ()):
            raise choice.error("work_group_sizes", "a CPU work group has one thread. Remove it, and pass `threads`.")
        if is_cpu and (entry.pipeline_depth or 1) > 1:
            raise choice.error("pipeline_depth", "the CPU pipeline has no stages. Remove it.")
        for field in ("parallel_tile_sizes", "subgroup_size", "store_stage"):
            if is_cpu and getattr(entry, field) is not None:
                raise choice.error(field, "is for GPUs. Remove it.")
        if is_cpu and entry.precision in ("tf32", "f16"):
            raise choice.error("precision", f"a CPU has no {entry.precision} kernels. Use int16, which is as accurate.")
        if not is_cpu and entry.winograd is not None:
            raise choice.error("winograd", "is for the CPU. Remove it.")
        if (entry.match is None) != (config.options[0].match is None):
            raise choice.error("match", "either every entry has a match, or none has. Add the missing ones.")


class Assignment:
    def __init__(self, config: Config | None, matmuls: Sequence[Matmul], target: Target) -> None:
        arch = config and config.target.arch
        foreign = bool(arch) and arch != target.arch
        if arch and isinstance(target, CpuTarget):
            foreign = not target.has_registers_of(arch)
        self._choices = [Choice(number, e, foreign) for number, e in enumerate(config.options if config else [])]
        self._matmuls = matmuls
        self._is_positional = any(choice.entry.match is None for choice in self._choices)
        self._by_shape: dict[MatmulShape, Choice | None] = {}
        self._used: set[int] = set()
        self._passed_over: set[int] = set()  # for an entry that addresses a single op
        if self._is_positional:
            self._chosen = _line_up(self._choices, [each for each in matmuls if not each.shape.is_convolution])
        else:
            single = self._single_ops()
            found = ((each.serial, single.get(each.serial) or self._matching_op(each)) for each in matmuls)
            self._chosen = {serial: choice for serial, choice in found if choice}
            self._passed_over = {
                c.number for each in matmuls if each.serial in single and (c := self._matching_op(each))
            }

    @property
    def choices(self) -> Sequence[Choice]:
        return self._choices

    def chosen(self, serial: int) -> Choice | None:
        return self._chosen.get(serial)

    def split_k(self, serial: int) -> int:
        return self._chosen[serial].entry.split_k if serial in self._chosen else 1

    def settings(self, serial: int) -> object:
        """Equal for matmuls that may run as one."""
        return self._chosen[serial].entry.model_dump_json(exclude={"match"}) if serial in self._chosen else None

    def offer(self, matmuls: Sequence[Matmul], joint: MatmulShape | None = None) -> list[Choice | None]:
        """The entries for the matmuls of one kernel. One that gives their `joint` N comes first."""
        together = self._matching(joint) if joint and not self._is_positional else None
        own = self._chosen.get(matmuls[0].serial) if matmuls else None
        is_single = own and own.entry.match and own.entry.match.index is not None
        if together and is_single:
            self._passed_over.add(together.number)
        if is_single or (together and not (together.entry.match and together.entry.match.n)):
            together = None
        return [together or self._chosen.get(matmul.serial) for matmul in matmuls]

    def take(self, matmuls: Sequence[Matmul], joint: MatmulShape | None = None) -> list[Choice | None]:
        """What `offer` gives, checked, and counted as used."""
        choices = self.offer(matmuls, joint)
        for matmul, choice in zip(matmuls, choices, strict=True):
            if choice:
                self._used.add(choice.number)
                if matmul.shape.is_convolution and choice.entry.pipeline != "CPU":
                    raise choice.error("match", "convolutions take entries only on the CPU. Remove it.")
                if matmul.shape.dynamic and choice.entry.pipeline != "CPU":
                    raise choice.error(
                        "match", f"a GPU entry needs fixed sizes, and {matmul.shape} is dynamic. Remove it."
                    )
                if choice.entry.split_k > 1 and ("k" in matmul.shape.dynamic or matmul.shape.k % choice.entry.split_k):
                    raise choice.error("split_k", f"{choice.entry.split_k} does not divide the K of {matmul.shape}.")
        return choices

    def finish(self, expects_all: bool) -> None:
        """Reports the entries that no kernel took, unless the config is known to cover more than this program."""
        unused = [choice for choice in self._choices if choice.number not in self._used]
        for matmul in self._matmuls:
            if (choice := self._chosen.get(matmul.serial)) in unused and choice and matmul.shape.dtype != "f32":
                raise choice.error(
                    "match",
                    f"{matmul.shape} runs on IREE's own codegen, which takes no CPU entry. Remove it.",
                )
        unused = [choice for choice in unused if choice.number not in self._passed_over]
        if not (unused and expects_all):
            return
        listed = ", ".join(f"options[{choice.number}].match" for choice in unused[:10]) + ", ..." * (len(unused) > 10)
        advice = f"The model has {_summary(self._matmuls)}. `shark inspect` writes a config for them."
        if not self._used:
            raise ConfigError(f"Nothing in the config applies to this model ({listed}). {advice}")
        warnings.warn(f"Config entries that apply to no op: {listed}. {advice}", ConfigWarning, stacklevel=5)

    def _single_ops(self) -> dict[int, Choice]:
        """The entries that give an `index`, by the serial of their op. Its shape must still match."""
        single: dict[int, Choice] = {}
        for choice in self._choices:
            match = choice.entry.match
            if match and match.index is not None and match.index < len(self._matmuls):
                matmul = self._matmuls[match.index]
                if match.accepts(matmul.shape) and (first := single.setdefault(matmul.serial, choice)) is not choice:
                    raise choice.error("match", f"options[{first.number}] addresses the same op. Keep one.")
        return single

    def _matching_op(self, matmul: Matmul) -> Choice | None:
        """An entry may also give a batch that the op's shape has folded away, as SHARK's files do."""
        as_written = self._matching(matmul.written)
        if as_written and as_written.entry.match and as_written.entry.match.b:
            return as_written
        return self._matching(matmul.shape)

    def _matching(self, shape: MatmulShape) -> Choice | None:
        """The entry that says most about the shape."""
        if shape not in self._by_shape:
            found = [
                c for c in self._choices if (match := c.entry.match) and match.index is None and match.accepts(shape)
            ]
            most = max((_specificity(choice, shape) for choice in found), default=None)
            best = [choice for choice in found if _specificity(choice, shape) == most]
            for other in best[1:]:
                if other.entry.model_dump(exclude={"match"}) != best[0].entry.model_dump(exclude={"match"}):
                    raise other.error(
                        "match",
                        f"options[{best[0].number}] also matches {shape}, with other settings. Keep one.",
                    )
                self._used.add(other.number)
            self._by_shape[shape] = best[0] if best else None
        return self._by_shape[shape]


def _specificity(choice: Choice, shape: MatmulShape) -> tuple[int, int]:
    """A dynamic size matches its example's value, which says less than a fixed one does."""
    keys = choice.entry.match.model_dump(exclude_none=True).keys() if choice.entry.match else set()
    return len(keys - set(shape.dynamic)), len(keys)


def _line_up(choices: Sequence[Choice], matmuls: Sequence[Matmul]) -> dict[int, Choice]:
    """SHARK's files list all matmuls, or all but attention's. The batched ones have a longer tile."""
    unbatched = [matmul for matmul in matmuls if not matmul.shape.is_batched]
    listed = next((each for each in (matmuls, unbatched) if len(each) == len(choices)), None)
    cure = f"It has {_summary(matmuls)}. Give each entry a `match`, or list them as `shark inspect` does."
    if listed is None:
        raise ConfigError(
            f"The config has {len(choices)} positional entries, and the model has {len(matmuls)} matmuls "
            f"({len(unbatched)} without a batch). {cure}"
        )

    def misfits(order: Sequence[Matmul]) -> list[str]:
        lengths = [len(choice.entry.work_group_tile_sizes or ()) for choice in choices]
        marked = {length for length, choice in zip(lengths, choices, strict=True) if choice.entry.split_k == 1}
        return [
            f"options[{choice.number}] has {length} tile sizes and would meet {matmul.shape}"
            for matmul, choice, length in zip(order, choices, lengths, strict=True)
            if {3, 4} <= marked and length == 3 and matmul.shape.is_batched
        ]

    for order in (listed, sorted(listed, key=lambda matmul: matmul.serial)):
        if not misfits(order):
            return {matmul.serial: choice for matmul, choice in zip(order, choices, strict=True)}
    raise ConfigError(
        f"The {len(choices)} positional entries do not line up with the model: {misfits(listed)[0]}. {cure}"
    )


def _summary(matmuls: Iterable[Matmul]) -> str:
    counts = Counter(matmul.shape for matmul in matmuls)
    return ", ".join(f"{count} of {shape}" for shape, count in list(counts.items())[:20]) or "no matmuls"
