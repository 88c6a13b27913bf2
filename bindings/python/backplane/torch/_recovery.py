"""Which tensors outlive a loss of the device, and going back to a whole step of training."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils import _pytree

from . import _build, _module

_watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def _owners_in(thing: object) -> Iterator[Any]:
    """The tensors, modules and optimizers in collections of any depth. A generator can be read only once, so keep the result."""
    if isinstance(thing, torch.Tensor | torch.nn.Module | Optimizer):
        yield thing
    elif isinstance(thing, Iterable) and not isinstance(thing, str | bytes):
        for part in thing.values() if isinstance(thing, Mapping) else thing:
            yield from _owners_in(part)
    else:
        raise TypeError(f"a tensor, a module, an optimizer or a collection of those is needed, not {thing!r}")


def _tensors_of(owners: Iterable[Any]) -> Iterator[torch.Tensor]:
    for owner in owners:
        if isinstance(owner, torch.nn.Module):
            yield from owner.parameters()
            yield from owner.buffers()
        elif isinstance(owner, Optimizer):
            yield from filter(torch.is_tensor, _pytree.tree_leaves([owner.param_groups, *owner.state.values()]))
        else:
            yield owner


def _on_the_device(owners: Iterable[Any]) -> list[torch.Tensor]:
    return [t for t in _tensors_of(owners) if t.device.type == "backplane"]


def _generators() -> list[torch.Generator]:
    return [torch.default_generator, *map(_build.load().default_generator, range(_module.device_count()))]


def keep(*things: object) -> None:
    """Moves the device's tensors of modules and optimizers, or given ones, into memory that outlives a loss. It blocks.

    They stay the same objects, and so do their views. An optimizer's state is also kept whenever a step has made more.
    """
    owners = list(_owners_in(things))
    _build.load().keep(_on_the_device(owners), False)
    for owner in owners:
        if isinstance(owner, Optimizer) and owner not in _watched:
            _watched.add(owner)
            owner.register_step_post_hook(lambda optimizer, _args, _options: keep(optimizer))


def seal(*things: object) -> None:
    """Is `keep` for tensors that are only read from now on. A write raises, and a wild kernel faults and changes nothing."""
    _build.load().keep(_on_the_device(_owners_in(things)), True)


class Checkpoint:
    """The last whole step of a training, in durable memory. Making one keeps the modules and optimizers, and saves them.

    A loss in the middle of a step can leave some tensors updated and others not. So a checkpoint has two copies of every
    tensor, and `save` overwrites only the older. It also has the optimizers' settings and the state of random operators.
    """

    def __init__(self, *things: object) -> None:
        self._owners = list(_owners_in(things))
        self._optimizers = [owner for owner in self._owners if isinstance(owner, Optimizer)]
        # Each has a tensor and its copy, by the tensor's id. The first is the whole one.
        self._slots: list[dict[int, tuple[torch.Tensor, torch.Tensor]]] = [{}, {}]
        self.save()

    def save(self, note: object = None) -> None:
        """Makes the present state the one that `restore` goes back to, or else raises. It blocks.

        The note is a plain value that belongs to this state, such as the number of the next step.
        """
        keep(self._owners)
        older, slot = self._slots[1], {}
        for t in _tensors_of(self._owners):
            known = older.get(id(t), (None, None))[1]
            fits = known is not None and (known.shape, known.dtype, known.device) == (t.shape, t.dtype, t.device)
            slot[id(t)] = t, known if fits else torch.empty_like(t, requires_grad=False)
        with torch.no_grad():
            for t, saved in slot.values():
                saved.copy_(t)
        keep([saved for _, saved in slot.values()])
        for index in {t.device.index for t, _ in slot.values() if t.device.type == "backplane"}:
            torch.accelerator.synchronize(index)
        # The structure is copied, and each tensor in it is still the optimizer's own.
        own = {key: t for key, (t, _) in slot.items()}
        settings = [copy.deepcopy((o.param_groups, o.state), dict(own)) for o in self._optimizers]
        self._slots, self._rest = [slot, self._slots[0]], (settings, [g.get_state() for g in _generators()], copy.deepcopy(note))

    def restore(self) -> Any:
        """Goes back to the last `save`, drops all gradients, and returns that save's note. After a loss, `recover` first."""
        settings, random_states, note = self._rest
        with torch.no_grad():
            for t, saved in self._slots[0].values():
                t.copy_(saved)
                t.grad = None
        own = {key: t for key, (t, _) in self._slots[0].items()}
        for optimizer, setting in zip(self._optimizers, settings, strict=True):
            optimizer.param_groups, optimizer.state = copy.deepcopy(setting, dict(own))
        for generator, state in zip(_generators(), random_states, strict=True):
            generator.set_state(state)
        return copy.deepcopy(note)
