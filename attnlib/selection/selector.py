"""Deciding between backends: which are candidates, which ranks first, and whether the winners really work here."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeAlias

from attnlib import registry
from attnlib.backend import Backend
from attnlib.capabilities import demand_of
from attnlib.errors import BackendUnavailableError
from attnlib.hardware import Hardware
from attnlib.libraries import Installed
from attnlib.probing.probe import Probe, probe_for
from attnlib.runtime.support import builds_of
from attnlib.selection import ranking
from attnlib.selection.ranking import OWN_KERNELS, Batches, Estimate
from attnlib.spec import Phase, Spec

# Add another backend, with its import and compilation, only if it is 1.5% faster.
_MIN_SPEEDUP = 1.015
_MIN_HOST_SPEEDUP = 1.1  # host times are that much noisier
Route: TypeAlias = tuple[Batches, ...]


@dataclass(frozen=True)
class Request:
    spec: Spec
    hardware: Hardware
    phases: tuple[Phase, ...]
    forced: tuple[str, ...] = ()
    named_card: bool = False
    """Judge by declared support alone, whatever is installed here."""


class Selector:
    """Ranks on what is already known, tries only the winners, and ranks again if one of them fails."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._obstacles: dict[str, str | None] = {}

    def winners(self, names: Sequence[str], routes: Iterable[Route]) -> dict[Route, str]:
        """The backend for each route, which is the kinds of batch that it must serve. Empty if none can.

        Host-bound routes come last, and are left out where the profile lacks the host times to decide them.
        """
        routes = list(routes)
        while candidates := [name for name in names if next(self.reasons(name), None) is None]:
            chosen = self._assign(candidates, routes)
            if self.request.named_card or self._try_winners(list(dict.fromkeys(chosen.values()))):
                for name in candidates:  # one may have lost only because it fell back
                    if trial := builds_of(registry.declared(name)).trial(self.request.hardware):
                        trial.warn()
                return chosen
        return {}

    def estimates(self, names: Iterable[str], kinds: Route) -> dict[str, Estimate | None]:
        return {name: self._estimate(registry.declared(name), self.build(name), kinds) for name in names}

    def yields_to(self, name: str, others: Iterable[str]) -> list[str]:
        """Those of `others` that use tensor cores where this backend cannot."""
        preferred = registry.declared(name)._yields_prefill_to(self.request.spec, self.request.hardware)
        return [other for other in others if other in preferred]

    def build(self, name: str) -> Installed | None:
        return None if self.request.named_card else builds_of(registry.declared(name)).presume()

    def reasons(self, name: str) -> Iterator[str]:
        """What is known against a backend, cheapest first. Nothing is imported or launched to find out."""
        request = self.request
        try:
            backend = registry.declared(name)
        except BackendUnavailableError as error:
            yield str(error)
            return
        if not (request.hardware.present or request.named_card):
            yield f"device {request.spec.device} is not in this machine, or this torch cannot use it"
            return
        yield from (declared := self._declared_reasons(backend, None))
        # Advise installing a library only if it declares the request.
        if not request.named_card and (problems := builds_of(backend).problems(with_fix=not declared)):
            yield from problems
            return
        found = self.build(name)
        if found and not declared:
            yield from (declared := [f"{each} by {found}" for each in self._declared_reasons(backend, found)])
        if found and not declared:
            known = builds_of(backend).findings(found).faults
            for probe in self._probes(backend, found):
                if fault := known.get(str(probe)):
                    yield f"{found} failed a trial launch: {fault}"
        if obstacle := self._obstacles.get(name):
            yield obstacle

    def check_imports(self) -> None:
        """Find out whether each library imports and can run here, even where it would not win."""

        def import_in_child(backend: Backend) -> None:
            with suppress(BackendUnavailableError):
                builds_of(backend).confirm()

        backends = registry.loadable() if self.request.hardware.present else {}
        with ThreadPoolExecutor() as pool:
            list(pool.map(import_in_child, [each for each in backends.values() if each.third_party]))
        for name, backend in backends.items():
            with suppress(BackendUnavailableError):
                builds_of(backend).confirm()
                self._obstacles[name] = backend.obstacle(self.request.hardware)

    def _estimate(self, backend: Backend, installed: Installed | None, kinds: Route) -> Estimate | None:
        """Where the page size is open, a backend is judged at the one that it would pick."""
        spec, hardware = self.request.spec, self.request.hardware
        if spec.page_size is None and "decode" in self.request.phases:
            spec = replace(spec, page_size=backend.nearest_page_size(spec, installed, hardware))
        return ranking.estimate(backend, installed, spec, hardware, kinds)

    def _assign(self, candidates: list[str], routes: list[Route]) -> dict[Route, str]:
        on_device = [kinds for kinds in routes if kinds[0] not in ranking.HOST_BOUND.values()]
        best = self._first(candidates, tuple(x for kinds in on_device for x in kinds if isinstance(x, str)), [])
        in_use: list[str] = []
        for kinds in on_device:
            in_use.append(self._first(candidates, kinds, [best, *in_use]))
        contenders = dict.fromkeys(on_device, candidates)
        for kinds in routes[len(on_device) :]:
            timed = [name for name, each in self.estimates(candidates, kinds).items() if each]
            if len(timed) > 1 and set(in_use) <= set(timed):
                contenders[kinds] = timed
                in_use.append(self._first(timed, kinds, in_use, _MIN_HOST_SPEEDUP))
        members = [name for name in candidates if name in in_use]
        lacking = [name for name in members if self._declared_reasons(registry.declared(name), self.build(name), True)]
        if 0 < len(lacking) < len(members):  # a plan is routed before `run` says whether it wants the LSE
            return self._assign([best] if best in lacking else [x for x in candidates if x not in lacking], routes)
        # A backend that is in use costs nothing more, so each route takes the best of those, as `Routed` will.
        return {kinds: self._first([x for x in members if x in able], kinds, []) for kinds, able in contenders.items()}

    def _first(self, candidates: list[str], kinds: Route, in_use: list[str], margin: float = _MIN_SPEEDUP) -> str:
        if self.request.forced:
            return candidates[0]
        estimates = self.estimates(self._default_order(candidates, kinds), kinds)
        order = ranking.rank(estimates)
        if best := estimates[order[0]]:
            for name in order:
                if name in in_use and (each := estimates[name]) and each.slowdown <= best.slowdown * margin:
                    return name
        return order[0]

    def _default_order(self, candidates: list[str], kinds: Route) -> list[str]:
        """Tensor cores decide only batches that are bound by arithmetic. Reading pages in place decides the others."""
        own_mask = ranking.has_own_mask(self.request.spec)
        order = sorted(candidates, key=lambda name: self.request.hardware.arch not in registry.declared(name)._first_on)
        order.sort(key=lambda name: not (own_mask and name == OWN_KERNELS))
        if set(map(ranking.kind_in, kinds)) <= set(ranking.COMPUTE_BOUND):
            for name in candidates:
                if ahead := self.yields_to(name, order):
                    order.remove(name)
                    order.insert(order.index(ahead[-1]) + 1, name)
        return order

    def _try_winners(self, names: list[str]) -> bool:
        """Try the winners. False if one failed or changed its build or kernels, so that the ranking must be redone."""
        presumed = {name: self.build(name) for name in names}

        def examine(name: str) -> None:
            backend, found = registry.declared(name), presumed[name]
            if found and backend.third_party:
                builds_of(backend).examine(found, self._probes(backend, found))

        with ThreadPoolExecutor() as pool:
            list(pool.map(examine, names))
        for name in names:
            backend = registry.declared(name)
            if next(self.reasons(name), None) or self.build(name) != presumed[name]:
                return False
            try:
                builds_of(backend).activate()
            except BackendUnavailableError:
                return False
            self._obstacles[name] = backend.obstacle(self.request.hardware)
            if self._obstacles[name] or backend.installed != presumed[name]:
                return False
            kernel = builds_of(backend).kernel_name(self.request.hardware)
            builds_of(backend).tuned(self.request.spec.device)
            if builds_of(backend).kernel_name(self.request.hardware) != kernel:
                return False
        return True

    def _probes(self, backend: Backend, found: Installed) -> list[Probe]:
        return [probe_for(backend, found, self.request.spec, phase) for phase in self.request.phases]

    def _declared_reasons(self, backend: Backend, installed: Installed | None, lse: bool = False) -> list[str]:
        request, by_phase = self.request, {}
        for phase in request.phases:
            demand = demand_of(request.spec, phase, request.hardware) | {"any_lengths": True, "return_lse": lse}
            by_phase[phase] = backend.refusals(demand, installed)
            holding = [region.by_name_only for region in backend.regions if not region.misses(demand)]
            if holding and all(holding) and backend.name not in request.forced:
                by_phase[phase].append(holding[0])
        return list(
            dict.fromkeys(
                reason if all(reason in others for others in by_phase.values()) else f"in {phase}, {reason}"
                for phase, reasons in by_phase.items()
                for reason in reasons
            )
        )
