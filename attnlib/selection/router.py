"""Several backends as one: each plan goes to the one that was measured fastest on its kind of batch."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from math import inf
from operator import mul
from typing import NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnlib import registry
from attnlib.backend import Backend
from attnlib.capabilities import Demand, Region, demand_of, objections
from attnlib.errors import BackendUnavailableError
from attnlib.hardware import hardware_of, resolve_device
from attnlib.kernel import Call, GraphSupport, Kernel, Launcher, Limits, Plan, Result
from attnlib.libraries import Installed
from attnlib.selection import ranking
from attnlib.selection.model import Layer, Size
from attnlib.selection.profiles import AUTO
from attnlib.selection.ranking import OWN_KERNELS, Kind, Sample, Work
from attnlib.selection.selector import Request, Selector
from attnlib.spec import PHASES, Phase, Spec

_LONG_PREFIX = 1024  # keys
_GROWTH = 16  # a decode loop is routed again each time that it grows by one part in so many
_SHARING_BUCKET, _SHARING_MARGIN = 16, 1.05
"""A bucket of so many sequences may come to share prefixes, which is worth this much time while it does not."""


class _Detours(NamedTuple):
    """The members that take some batches from the one that is fastest on their kind."""

    quickest: Backend | None = None
    """On the host."""
    hidden: Work = Work(0, 0)
    """What `quickest` does on the device in the time that the usual member takes to launch."""
    sharing: Backend | None = None
    near: bool = False
    """Whether `sharing` is nearly as fast as the usual member where nothing is shared."""
    rivals: "_Rivals | None" = None


class _Rivals:
    """The members that are each the fastest on some of the profile's batches of one kind, and our own kernels."""

    def __init__(self, selector: Selector, names: list[str], usual: str, kind: Kind) -> None:
        spec, hardware = selector.request.spec, selector.request.hardware
        self.selector, self.kind, self.usual = selector, kind, usual
        self.layer, listed = Layer.of(spec, kind != "packed prefill"), ranking.samples(spec, hardware, kind)
        self.listed = {each.size for each in listed}
        self.names = [name for name in names if next(selector.reasons(name), None) is None]
        winners = {OWN_KERNELS, *(self._first(each) for each in listed)}
        self.names = [x for x in names if x == usual or (x in winners and selector.winners([x], [(kind,)]))]
        self.fastest = lru_cache(maxsize=4096)(lambda *batch: registry.declared(self._first(Sample(kind, *batch))))

    def _first(self, sample: Sample) -> str:
        """Only a member with an estimate takes a batch from the usual one, and only if that has one too."""
        known = {name: each for name, each in self.selector.estimates(self.names, (sample,)).items() if each}
        return ranking.rank(known)[0] if self.usual in known else self.usual

    def member(self, query_lens: list[int], kv_lens: list[int]) -> Backend:
        size = Size.of(self.layer, query_lens, kv_lens)
        if size not in self.listed:
            return self.fastest(size.rounded(), False)
        return self.fastest(size, self.layer.page_size is None and len(set(zip(query_lens, kv_lens, strict=True))) == 1)


class Routed(Backend):
    """It supports whatever one of its members does. The first member decides the page size, where that is open."""

    def __init__(self, members: Sequence[Backend], name: str | None = None) -> None:
        self.members = tuple(members)
        self.name = name or "+".join(member.name for member in members)
        self.alignment = max(member.alignment for member in members)
        self.ignores_unused_nan = all(member.ignores_unused_nan for member in members)
        self.pads_graphs = any(member.pads_graphs for member in members)

    @cached_property
    def regions(self) -> Sequence[Region]:  # type: ignore[override]
        return [
            replace(region, build=None)
            for member in self.members
            for region in member.regions
            if not region.by_name_only and region.build in (None, member.installed and member.installed.library.build)
        ]

    def refusals(self, demand: Demand, installed: Installed | None) -> list[str]:
        each = [member.refusals(demand, member.installed) for member in self.members]
        return (objections(self.regions, demand) or min(each, key=len)) if all(each) else []

    def page_size(self, spec: Spec) -> int:
        self.require(spec, "decode")
        return self._able(spec, "decode")[0].page_size(spec)

    def workspace_bytes(self, spec: Spec, limits: Limits) -> int:
        able = {member for phase in PHASES for member in self._able(spec, phase)}
        return max((member.workspace_bytes(spec, limits) for member in able), default=0)

    def graph_support(self, spec: Spec) -> GraphSupport:
        by_phase = ([member.graph_support(spec) for member in self._able(spec, phase)] for phase in PHASES)
        return min((max(each, key=_level) for each in by_phase if each), key=_level, default="none")

    def _cache_alignment(self, spec: Spec) -> int:
        """A member that cannot read this spec's cache has no say in it."""
        return max((member.alignment for member in self._able(spec, "decode")), default=1)

    def kernel(self, spec: Spec, phase: Phase, limits: Limits, workspace: Tensor) -> Kernel:
        return _Router(spec, limits, workspace, self, phase)

    @lru_cache(maxsize=1024)  # noqa: B019
    def route(
        self, spec: Spec, phase: Phase, kinds: tuple[Kind, ...], graph: bool = False, device_lengths: bool = False
    ) -> Backend:
        """The member that is fastest on the device for batches of these kinds."""
        selector, names = self._entrants(spec, phase, graph, device_lengths)
        if winners := selector.winners(names, [kinds]):
            return registry.declared(winners[kinds])
        reasons = "; ".join(f"{name}: {reason}" for name in names for reason in selector.reasons(name))
        raise BackendUnavailableError(f"no route of {self.name} can run {phase} for {selector.request.spec}: {reasons}")

    @lru_cache(maxsize=1024)  # noqa: B019
    def _detours(
        self, usual: Backend, spec: Spec, phase: Phase, kinds: tuple[Kind, ...], graph: bool, device_lengths: bool
    ) -> _Detours:
        selector, names = self._entrants(spec, phase, graph, device_lengths)
        on_device, on_host = (
            {name: each.slowdown for name, each in selector.estimates(names, wanted).items() if each}
            for wanted in (kinds, (ranking.HOST_BOUND[phase],))
        )
        found = _Detours()
        if usual.name in on_host and not graph:
            name = min((each for each in on_host if each in on_device), key=on_host.__getitem__, default=usual.name)
            if on_host[name] < on_host[usual.name] and selector.winners([name], [kinds]):
                work = ranking.work_in(on_host[usual.name] / on_device[name], spec, selector.request.hardware)
                found = _Detours(registry.declared(name), work)
        if OWN_KERNELS in names and not (spec.alibi or spec.key_ranges or spec.bias):
            near = on_device.get(OWN_KERNELS, inf) <= on_device.get(usual.name, 0) * _SHARING_MARGIN
            sharing = registry.declared(OWN_KERNELS)
            found = found if sharing is usual else found._replace(sharing=sharing, near=near)
        if len(names) > 1 and not (graph or device_lengths):
            rivals = _Rivals(selector, names, usual.name, kinds[0])
            found = found._replace(rivals=rivals if len(rivals.names) > 1 else None)
        return found

    def _entrants(self, spec: Spec, phase: Phase, graph: bool, device_lengths: bool) -> tuple[Selector, list[str]]:
        able = self._able(spec, phase)
        if graph:  # later plans of the bucket may use all that was promised
            promised = _level(self.graph_support(spec))
            able = [member for member in able if _level(member.graph_support(spec)) >= promised]
        spec = replace(spec, device_lengths=spec.device_lengths or device_lengths)
        names = [name for name in registry.backend_names() if any(member.name == name for member in able)]
        return Selector(Request(spec, hardware_of(spec.device), (phase,))), names

    def _able(self, spec: Spec, phase: Phase) -> list[Backend]:
        able = [member for member in self.members if member.supports(spec, phase)]
        if spec.batch_invariant:  # two kernels round differently, so the batch must not choose between them
            return ([member for member in able if member.supports(spec)] or able)[:1]
        # A plan is routed before `run` says whether it wants the LSE, so members that have one come alone.
        demand = demand_of(spec, phase, hardware_of(spec.device))
        return [each for each in able if not each.refusals(demand | {"return_lse": True}, each.installed)] or able


class _Router(Kernel):
    member: Backend
    _for_lse: Backend | None = None
    """Takes the plan back from a rival whose quick kernel has no LSE, once `run` asks for one."""

    def __init__(self, spec: Spec, limits: Limits, workspace: Tensor, backend: Routed, phase: Phase) -> None:
        super().__init__(spec, limits, workspace)
        self.backend, self.phase, self.mask = backend, phase, spec.mask
        self.kernels: dict[Backend, Kernel] = {}
        self._routed: tuple[list[int], int, int, bytes] = [], 0, 0, b""
        """Of the plan that was routed last: its queries, its most keys, all its keys, and its first pages."""

    def prepare(self, plan: Plan) -> None:
        if not (plan.graph and self.kernels):  # a bucket keeps its first route
            if not self._follows(plan):
                self._take(self._member(plan), plan)
        elif plan.host_kv_lens is None:
            self.member.require(self.spec, self.phase, device_lengths=True)
        self.kernels[self.member].prepare(plan)

    def _follows(self, plan: Plan) -> bool:
        """Whether it is a later step of the decode loop that was routed last, and has hardly grown since."""
        query_lens, longest, keys, pages = self._routed
        if plan.host_query_lens != query_lens or plan.host_kv_lens is None or plan.host_page_table is None:
            return False
        steps = plan.max_kv_len - longest
        return (
            0 <= steps <= longest // _GROWTH
            and sum(plan.host_kv_lens) == keys + steps * len(query_lens)
            and plan.host_page_table[:, 0].tobytes() == pages
        )

    def _take(self, member: Backend, plan: Plan) -> None:
        self.member, kernel = member, self._kernel(member)
        self.__dict__["run"] = kernel.run  # so that a layer's call does not pass through here
        if self._for_lse and member._compiles_dense_shapes:
            del self.__dict__["run"]
        pages = b"" if plan.host_page_table is None else plan.host_page_table[:, 0].tobytes()
        self._routed = plan.host_query_lens, plan.max_kv_len, sum(plan.host_kv_lens or ()), pages

    def _kernel(self, member: Backend) -> Kernel:
        if member not in self.kernels:
            self.kernels[member] = member.kernel(self.spec, self.phase, self.limits, self.workspace)
        return self.kernels[member]

    def run(self, plan: Plan, call: Call) -> Result:
        if call.return_lse and self._for_lse:
            member, self._for_lse = self._for_lse, None
            self._take(member, plan)
            self.kernels[member].prepare(plan)
        return self.kernels[self.member].run(plan, call)

    def _launcher(self, plan: Plan, q: Tensor, k: Tensor, v: Tensor) -> Launcher | None:
        return self.kernels[self.member]._launcher(plan, q, k, v)

    def _member(self, plan: Plan) -> Backend:
        case = self.spec, self.phase, self._kinds(plan), plan.graph, plan.host_kv_lens is None
        usual, self._for_lse = self.backend.route(*case), None
        quickest, hidden, sharing, near, rivals = self.backend._detours(usual, *case)
        if rivals and (fastest := rivals.member(plan.host_query_lens, plan.host_kv_lens or [])) is not usual:
            self._for_lse, usual = usual, fastest
            quickest, hidden, sharing, near, _ = self.backend._detours(usual, *case)
        if sharing and (table := plan.host_page_table) is not None:
            large_bucket = plan.graph and len(plan.host_query_lens) >= _SHARING_BUCKET
            if (near and large_bucket) or self._shares_prefixes(plan, table):
                return sharing
        return quickest if quickest and self._is_within(plan, hidden) else usual

    def _kinds(self, plan: Plan) -> tuple[Kind, ...]:
        if plan.page_table is None:
            return ranking.KINDS["prefill"]
        if plan.graph or plan.host_kv_lens is None:
            return ranking.possible_kinds(len(plan.host_query_lens), plan.max_query_len)
        return (ranking.kind_of(plan.host_query_lens, plan.host_kv_lens, self.mask),)

    def _is_within(self, plan: Plan, work: Work) -> bool:
        keys = plan.host_kv_lens or [plan.max_kv_len] * len(plan.host_query_lens)
        if most := self.mask.max_keys(plan.max_query_len):
            keys = [min(n, most) for n in keys]
        return sum(keys) <= work.keys and sum(map(mul, plan.host_query_lens, keys)) <= work.pairs

    def _shares_prefixes(self, plan: Plan, table: NDArray[np.int32]) -> bool:
        """Whether a quarter of the sequences, with few queries each, have key 1,024 in the same page as another."""
        column = (_LONG_PREFIX - 1) // (self.spec.page_size or 1)
        if column >= table.shape[1] or plan.host_kv_lens is None:
            return False
        pages = table[:, column].tolist()
        least = max(len(pages) // 4, 2)
        if len(pages) - len(set(pages)) < least:
            return False
        # Entries that no query reaches, past a sequence's end or behind its window, are all page 0.
        longest = _LONG_PREFIX + (self.mask.max_keys(0) or plan.max_kv_len)
        rows = zip(pages, plan.host_query_lens, plan.host_kv_lens, strict=False)
        pages = [page for page, q, n in rows if q <= ranking.FEW_QUERIES and _LONG_PREFIX <= n < longest]
        return len(pages) - len(set(pages)) >= least


def _level(support: GraphSupport) -> int:
    return get_args(GraphSupport).index(support)


def candidates(device: torch.device) -> list[str]:
    """The backends that `select` might choose on this device, whether or not they are installed."""
    hardware, backends = hardware_of(device), registry.loadable()
    here = {"device": hardware.device, "arch": hardware.arch}
    unfit = [name for name, each in backends.items() if all(r.by_name_only or r.misses(here) for r in each.regions)]
    return [name for name in registry.backend_names() if name not in unfit]  # a broken plug-in stays, to say so


def everything(device: torch.device | str | None = None) -> Backend:
    """Routing over every backend that `select` could choose here, so that conformance can check it on any spec."""
    where, members = resolve_device(device), []
    for name in candidates(where):
        with suppress(BackendUnavailableError):
            backend = registry.get_backend(name)
            members += [] if backend.obstacle(hardware_of(where)) else [backend]
    return Routed(members, AUTO)
