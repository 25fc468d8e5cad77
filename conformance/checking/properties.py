"""What must hold of a case. Every property also holds each result that it makes to the bound."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from random import Random
from typing import Any

import torch
from torch import Tensor

import attnlib
from attnlib.base.features import DECLARED
from attnlib.conformance.case import Case
from attnlib.conformance.checking.case_run import Inapplicable, Trial, require
from attnlib.conformance.checking.compare import Violation
from attnlib.conformance.checking.serving import far_pages, graph
from attnlib.conformance.generation.layout import Inputs, Result, bits, strided
from attnlib.conformance.generation.values import Problem, Sequence, generate


def bound(trial: Trial) -> None:
    trial.judge(trial.call(trial.problem))


def packed(trial: Trial) -> None:
    """Paged equals packed."""
    require(trial.case.phase == "decode" and not trial.case.kv_dtype)
    twin = trial.variant(phase="prefill")
    bound(trial)
    trial.judge(trial.call(twin), " of the same keys, packed,")


def pages(trial: Trial) -> None:
    """Neither the order of pages nor what unused slots hold matters."""
    require(trial.case.phase == "decode")
    first = trial.call(trial.problem)
    trial.judge(first)
    order = "shuffled" if trial.case.pages == "ordered" else "ordered"
    second = trial.call(trial.variant(pages=order, unused="junk" if trial.case.unused == "zero" else "zero"))
    trial.judge(second, " on other pages")
    if trial.case.batch_invariant:
        trial.same(first, second, "depends on its pages", "on other pages, with batch_invariant set")


def chunked(trial: Trial) -> None:
    """Chunked equals whole: later queries see earlier ones as a cached prefix."""
    require(trial.case.causal and any(queries > 1 for queries, _ in trial.case.lengths))
    chunks, random = [], Random(trial.case.seed)
    for each in trial.problem.sequences:
        if len(each.q) > 1:
            cut = random.randrange(1, len(each.q))
            keys = max(len(each.k) - len(each.q) + cut, 0)
            chunks.append(Sequence(each.q[:cut], each.k[:keys], each.v[:keys], min(each.shared, keys)))
            each = replace(each, q=each.q[cut:])
        chunks.append(each)
    in_chunks = trial.variant(chunks)
    bound(trial)
    trial.judge(trial.call(in_chunks), " in chunks")


def neighbours(trial: Trial) -> None:
    """A sequence gives the same result alone and in a batch: bit for bit, if the spec is batch-invariant."""
    sequences = trial.problem.sequences
    require(len(sequences) > 1)
    index = max(range(len(sequences)), key=lambda i: len(sequences[i].k) * bool(len(sequences[i].q)))
    alone = trial.variant([sequences[index]])
    together = trial.call(trial.problem)
    trial.judge(together)
    result = trial.call(alone)
    trial.judge(result, f" of sequence {index}, run alone,", alone)
    if trial.case.batch_invariant:
        start = sum(len(each.q) for each in sequences[:index])
        part = _rows(together, slice(start, start + len(sequences[index].q)))
        trial.same(part, result, "depends on its neighbours", f"when sequence {index} runs alone")


def merge(trial: Trial) -> None:
    """Merged halves equal the whole."""
    case, problem = trial.case, trial.problem
    sees_all = not case.causal or all(queries <= 1 for queries, _ in case.lengths)
    require(case.return_lse and sees_all and not case.sliding_window and not case.alibi)
    cuts = [Random(case.seed + i).randint(0, len(each.k)) for i, each in enumerate(problem.sequences)]
    pairs = list(zip(problem.sequences, cuts, strict=True))
    halves = [
        trial.variant([Sequence(each.q, each.k[:cut], each.v[:cut]) for each, cut in pairs]),
        trial.variant([Sequence(each.q, each.k[cut:], each.v[cut:]) for each, cut in pairs]),
    ]
    bound(trial)
    # Each half takes half of the sink's weight, so both keep the same spec.
    sinks = None if problem.sinks is None else problem.sinks - math.log(2)
    parts: list[Any] = [x for half in halves for x in trial.call(replace(half, sinks=sinks))]
    trial.judge(attnlib.merge(*parts), " of merged halves")


def out(trial: Trial) -> None:
    """Surplus rows of `q` are ignored, all of `out` is written, and nothing around it."""
    inputs = trial.place(trial.problem)
    attention, (rows, heads, width) = inputs.build(trial.backend), inputs.q.shape
    attention.plan(inputs.batch())
    q = strided(torch.cat([inputs.q, inputs.q.new_full((3, heads, width), torch.nan)]), trial.case.strides)
    margin = 0 if trial.case.strides == "dense" else 2
    buffer = q.new_full((16 + len(q) + 144, heads + margin, width), 77)
    target = buffer[16 : 16 + len(q), :heads].fill_(torch.nan)
    with trial.watching(inputs):
        result = inputs.run(attention, q, target)
    trial.judge(_rows((target, result[1]), slice(rows)), " written to out")
    target.fill_(77)
    if strays := int((buffer != 77).sum()):
        raise Violation("wrote outside out", f"{strays} elements around out were overwritten")


def repeat(trial: Trial) -> None:
    """Repeats agree bit for bit, and a later call neither changes an earlier result nor inherits from it."""
    inputs = trial.place(trial.problem)
    attention = inputs.build(trial.backend)
    attention.plan(inputs.batch())
    with trial.watching(inputs):
        first = inputs.run(attention)
        kept = first[0].clone(), None if first[1] is None else first[1].clone()
        trial.judge(kept)
        for _ in range(2):
            trial.same(kept, inputs.run(attention), "not repeatable", "when the same call is repeated")
    # The next layer: the same plan and addresses, and other values.
    fresh = generate(replace(trial.case, seed=trial.case.seed + 1), trial.subject.device, trial.problem.scales)
    fresh = replace(fresh, case=trial.case)
    _overwrite(inputs, trial.place(fresh))
    trial.judge(inputs.run(attention), " after new values at the same addresses", fresh)
    trial.same(kept, first, "result overwritten", "after a later call: the backend reuses its memory")
    for change, problem in _near_misses(trial):
        trial.judge(trial.call(problem), f" after a call that differed only in {change}", problem)


def replan(trial: Trial) -> None:
    """Two plans and runs with no wait between them: the same totals, in another order and on other pages."""
    other = trial.variant(trial.problem.sequences[::-1], seed=trial.case.seed + 1)
    pair = trial.place(trial.problem), trial.place(other)
    attention, batches, results = pair[0].build(trial.backend), [inputs.batch() for inputs in pair], []
    for inputs, batch in zip(pair, batches, strict=True):
        attention.plan(batch)
        results.append(inputs.run(attention))
    trial.judge(results[0], " of the first of two plans")
    trial.judge(results[1], " of the second of two plans", other)


def refusal(trial: Trial) -> None:
    """What lies outside the regions, or beyond its page table, is refused with one of attnlib's errors."""
    case = replace(trial.case, lengths=trial.case.lengths[:1], device_lengths=False)
    outside = [each for each in _steps_away(case) if not trial.subject.declares(each)]
    require(bool(outside) or case.phase == "decode")
    for each in Random(case.seed).sample(outside, min(len(outside), 3)):
        inputs = trial.place(generate(each, trial.subject.device))
        try:
            inputs.call(trial.backend)
        except attnlib.UnsupportedError:
            continue
        raise Violation("not refused", f"{each} lies outside the declared regions, and was not refused")
    if case.phase == "decode":
        inputs = trial.place(generate(replace(case, lengths=((1, case.page_size + 1),)), trial.subject.device))
        inputs.table = [[0]]
        try:
            inputs.call(trial.backend)
        except (attnlib.InvalidInputError, attnlib.UnsupportedError):
            return
        raise Violation("not refused", "a KV length beyond its row of the page table was not refused")


def _steps_away(case: Case) -> Iterator[Case]:
    steps: list[dict[str, Any]] = [{"head_dim": size} for size in (case.head_dim + 1, 72, 80, 96, 264)]
    steps += [{"dtype": name} for name in ("float16", "bfloat16", "float32", "float64")]
    steps += [{name: each.small} for name, each in DECLARED.items() if each.one_shot]
    steps += [{"causal": not case.causal}, {"scale": 0.07}, {"return_lse": True}]
    steps += [{"heads": case.kv_heads * group} for group in (3, 7)]
    steps += [{"lengths": (pair,)} for pair in ((3, 2), (1, 0), (33, 33))]
    if case.phase == "decode":
        steps += [{"page_size": size} for size in (1, 16, 24)] + [{"phase": "prefill", "kv_dtype": None}]
        steps += [{"kv_dtype": name, "allow_fp8_query": False} for name in ("float8_e4m3fn", "float8_e5m2")]
    else:
        steps.append({"phase": "decode"})
    return (replace(case, **step) for step in steps)


def _near_misses(trial: Trial) -> Iterator[tuple[str, Problem]]:
    """Problems that a cache with an incomplete key would take for this one. None needs another compiled kernel."""
    case = trial.case
    changes: list[dict[str, Any]] = [
        {name: value * 2} for name in ("scale", "soft_cap") if (value := getattr(case, name))
    ]
    changes += [{"sliding_window": case.sliding_window + 1}] if case.sliding_window else []
    changes += [{"kv_scales": "tensor" if case.kv_scales == "powers" else "powers"}] if case.kv_dtype else []
    changes.append({"lengths": tuple((queries, keys + 1) for queries, keys in case.lengths)})
    if trial.subject.device.type == "cpu":
        changes.append({"causal": not case.causal})
    for change in changes:
        if trial.subject.admits(near := replace(case, **change)):
            yield next(iter(change)), generate(near, trial.subject.device)


def _overwrite(inputs: Inputs, source: Inputs) -> None:
    for name, x in source.tensors().items():
        bits(inputs.tensors()[name]).copy_(bits(x))


def _rows(result: tuple[Tensor, Tensor | None], rows: slice) -> Result:
    return result[0][rows], None if result[1] is None else result[1][rows]


PROPERTIES: dict[str, Callable[[Trial], None]] = {
    each.__name__: each
    for each in (bound, packed, pages, chunked, neighbours, merge, out, repeat, replan, graph, far_pages, refusal)
}


def examine(trial: Trial) -> None:
    """Check the case's property or, where that does not apply to it, the bound alone."""
    try:
        PROPERTIES[trial.case.check](trial)
    except Inapplicable:
        trial.case = replace(trial.case, check="bound")
        bound(trial)
