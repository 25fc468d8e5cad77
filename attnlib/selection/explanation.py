"""A selection, in words."""

from dataclasses import dataclass
from typing import Literal

from attnlib import registry
from attnlib.selection import ranking
from attnlib.selection.ranking import OWN_KERNELS, Batches, Estimate
from attnlib.selection.selector import Selector
from attnlib.spec import Phase, Spec


@dataclass(frozen=True)
class Verdict:
    backend: str
    status: Literal["chosen", "outranked", "refused"]
    reasons: tuple[str, ...]
    """Each reason against a refused backend; otherwise, why it ranks where it does."""


@dataclass(frozen=True)
class Route:
    batches: str
    backend: str
    figures: str
    """The measurements behind the choice."""


@dataclass(frozen=True)
class Explanation:
    """Every backend's verdict on one request. Print it."""

    spec: Spec
    hardware: str
    phases: tuple[Phase, ...]
    verdicts: tuple[Verdict, ...]
    routes: tuple[Route, ...] = ()
    """The backend for each kind of batch, where a profile decided."""

    @property
    def chosen(self) -> str | None:
        """The name of what `select` returns."""
        names = [route.backend for route in self.routes] or [v.backend for v in self.verdicts if v.status == "chosen"]
        return "+".join(dict.fromkeys(names)) or None

    def __str__(self) -> str:
        lines = [f"{' and '.join(self.phases)} on {self.hardware}: {self.spec}"]
        width = max(len(verdict.backend) for verdict in self.verdicts)
        for verdict in self.verdicts:
            head = f"  {verdict.backend:<{width}}  {verdict.status:<9}  "
            lines.append(head + ("\n" + " " * len(head)).join(verdict.reasons))
        if self.routes:
            kinds = max(len(route.batches) for route in self.routes)
            lines.append("routes, with each backend's expected time over the fastest's:")
            lines += [f"  {each.batches:<{kinds}}  {each.backend:<{width}}  {each.figures}" for each in self.routes]
        return "\n".join(lines)

    __repr__ = __str__


def explain_choice(selector: Selector, winners: dict[Batches, str]) -> Explanation:
    request = selector.request
    against = {name: tuple(dict.fromkeys(selector.reasons(name))) for name in registry.backend_names()}
    candidates = [name for name, reasons in against.items() if not reasons]
    estimates = {} if request.forced else {kind: selector.estimates(candidates, (kind,)) for kind in winners}
    # A profile decides only where it has measured two of the candidates.
    measured = any(sum(map(bool, each.values())) > 1 for each in estimates.values())
    verdicts = []
    for name, reasons in against.items():
        won = name in winners.values()
        if reasons:
            verdicts.append(Verdict(name, "refused", reasons))
            continue
        if request.forced:
            why = "forced by name" if won else f"could run it, but {' or '.join(request.forced)} is forced"
        elif measured:
            why = _standing(selector, name, winners, [each[name] for each in estimates.values()])
        elif ahead := selector.yields_to(name, dict.fromkeys(winners.values())):
            why = f"{_share(name, winners)}; it cannot use this card's tensor cores, so {ahead[0]} takes prefill"
        elif won and len(set(winners.values())) > 1:
            why = f"{_share(name, winners)}; it uses this card's tensor cores"
        elif won and name == OWN_KERNELS and ranking.has_own_mask(request.spec):
            why = "it comes first for key ranges, trees and biases; no profile compares the backends that can run it"
        elif won:
            why = "the first in the default order that can run it; no profile compares the backends that can"
        else:
            why = f"could run it, but comes after {next(iter(winners.values()))} in the default order"
        verdicts.append(Verdict(name, "chosen" if won else "outranked", (why,)))
    routes = tuple(Route(str(kind), x, _figures(kind, estimates[kind], x)) for kind, x in winners.items() if measured)
    return Explanation(request.spec, str(request.hardware), request.phases, tuple(verdicts), routes)


def _share(name: str, winners: dict[Batches, str]) -> str:
    won = [str(kind) for kind, winner in winners.items() if winner == name]
    return "could run it" if not won else "for every batch" if len(won) == len(winners) else f"for {', '.join(won)}"


def _standing(selector: Selector, name: str, winners: dict[Batches, str], estimates: list[Estimate | None]) -> str:
    lead = _share(name, winners)
    rows = [each.nearest for each in estimates if each]
    if not rows:
        return f"{lead}; no profile compares it, so it keeps its place in the default order"
    text = f"{lead}; ranked by {' and '.join(dict.fromkeys(row.source for row in rows))}"
    found = selector.build(name)
    versions = {(row.version or "an unknown version").partition("+attnlib")[0] for row in rows}
    if found and found.version and found.version not in versions:
        text += f", which measured {' and '.join(sorted(versions))} where this is {found.version}"
    return text


def _figures(kind: Batches, estimates: dict[str, Estimate | None], winner: str) -> str:
    measured = {name: each for name in ranking.rank(estimates) if (each := estimates[name])}
    best = min((each.slowdown for each in measured.values()), default=1.0)
    text = ", ".join(f"{name} {each.slowdown / best:.2f}" for name, each in measured.items())
    row = measured[winner].nearest if winner in measured else None
    if row and kind in ranking.HOST_BOUND.values():
        return f"{text} ({row.host_us:,.1f} µs of host time on {row.workload})"
    return f"{text} ({row.us:,.1f} µs on {row.workload})" if row else f"not measured; {text}"
