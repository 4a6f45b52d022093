"""Runs a Plan for any number of callers."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.runtime.array import Array
from tilewright.runtime.device import Device
from tilewright.runtime.driver.encoder import encode
from tilewright.runtime.driver.instance import Instance, Trace
from tilewright.runtime.loaded import LoadedPlan
from tilewright.runtime.plan import Plan
from tilewright.runtime.state import HeldState
from tilewright.runtime.workspace import Workspace


class Executor:
    """Any number of threads may call one executor: each borrows a workspace for the length of its call.

    An input is a host array, an `Array` or any DLPack tensor. It is copied only if it is not where the Plan wants it.
    A sequence is a list, and an optional that holds nothing is None, or for an input left out. A Plan with state
    starts anew at each call, unless that is made through `open_state`.
    """

    def __init__(self, plan: Plan, threads: int, devices: Iterable[Device] = ()) -> None:
        self.plan, self.threads, self.draws = plan, threads, plan.draws
        self._loaded = LoadedPlan(plan, devices)
        self._constants = self._loaded.place_constants()
        images = [n for n, storage in enumerate(plan.storages) if storage.image and storage.kind == "temporary"]
        self._bytecode = encode(plan, {*self._constants, *images}, self._loaded.scattered)
        self._idle: list[Workspace] = []
        self._runs = itertools.count()

    def run(self, inputs: Mapping[str, Any], on_device: bool | None = None, entropy: int | None = None) -> list[Any]:
        """New NumPy arrays; or with `on_device`, `Array`s that stay where they were computed.

        By default they stay there if any input came from a GPU. If the Plan `draws` random numbers, those that have no
        seed follow from `entropy`, or by default from the system's.
        """
        workspace = self._borrow()
        try:
            return workspace.run(inputs, on_device, entropy)
        finally:
            self._idle.append(workspace)

    def trace(self, inputs: Mapping[str, Any]) -> Trace:
        workspace = self._borrow()
        try:
            return workspace.trace(inputs)
        finally:
            self._idle.append(workspace)

    def time_steps(self, inputs: Mapping[str, Any]) -> list[float]:
        """The seconds that each step takes in one run, summed over all the times that it is reached."""
        return self.trace(inputs).seconds

    def run_in_place(self, arguments: Sequence[Array | int], key: Hashable) -> None:
        """Runs a Plan that writes to its inputs: arrays that lie where it wants them, and the words of its numbers.

        Calls with equal keys must have the same shapes and numbers.
        """
        workspace = self._borrow()
        try:
            workspace.run_in_place(arguments, key)
        finally:
            self._idle.append(workspace)

    def release_memory(self) -> None:
        """Frees what earlier calls have left for the next ones."""
        self._idle.clear()

    def open_state(self, initial: Mapping[str, np.ndarray]) -> HeldState:
        return HeldState(self.plan, self._workspace(itertools.count()), initial)

    def _borrow(self) -> Workspace:
        try:
            workspace = self._idle.pop()
        except IndexError:
            return self._workspace(self._runs)
        if self.plan.states:
            workspace.instance.enter(self._bytecode.entries.reset)
        return workspace

    def _workspace(self, runs: itertools.count[int]) -> Workspace:
        fixed = self._constants | self._loaded.allocate_images("temporary")
        return Workspace(self._loaded, Instance(self._loaded, self._bytecode, self.threads, fixed), runs)
