"""What must hold of a case. Every property also checks each of its results against the bound."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import Any

import torch

import attnlib
from attnlib.base.features import DECLARED, FEATURES, features_on
from attnlib.base.memory import unexpanded
from attnlib.conformance.case import SWITCHES, VALUED, VARIANTS, Case
from attnlib.conformance.checking.case_run import CaseRun, Inapplicable, require
from attnlib.conformance.checking.compare import Violation
from attnlib.conformance.checking.serving import far_pages, graph
from attnlib.conformance.generation.layout import bits, strided
from attnlib.conformance.generation.values import Problem, SequenceValues, generate
from attnlib.kernel import Result


def bound(run: CaseRun) -> None:
    run.verify(run.call(run.problem))


def packed(run: CaseRun) -> None:
    """Paged equals packed."""
    require(run.case.phase == "decode" and not run.case.kv_dtype)
    twin = run.variant(phase="prefill")
    bound(run)
    run.verify(run.call(twin), " of the same keys, packed,")


def pages(run: CaseRun) -> None:
    """Neither the order of pages nor what unused slots hold matters."""
    require(run.case.phase == "decode")
    first = run.verify(run.call(run.problem))
    order = "shuffled" if run.case.pages == "ordered" else "ordered"
    second = run.call(run.variant(pages=order, unused="junk" if run.case.unused == "zero" else "zero"))
    run.verify(second, " on other pages")
    if run.case.batch_invariant:
        run.assert_identical(first, second, "depends on its pages", "on other pages, with batch_invariant set")


def chunked(run: CaseRun) -> None:
    """Chunked equals whole: later queries see earlier ones as a cached prefix."""
    require(run.case.causal and not run.case.tree and any(queries > 1 for queries, _ in run.case.lengths))
    chunks, random = [], Random(run.case.seed)
    for each in run.problem.sequences:
        if len(each.q) > 1:
            cut = random.randrange(1, len(each.q))
            keys = max(len(each.k) - len(each.q) + cut, 0)
            chunks.append(each.part(slice(cut), slice(keys)))
            each = each.part(slice(cut, None))
        chunks.append(each)
    in_chunks = _cut(run, chunks)
    bound(run)
    run.verify(run.call(in_chunks), " in chunks")


def neighbours(run: CaseRun) -> None:
    """A sequence gives the same result alone and in a batch: bit for bit, if the spec is batch-invariant."""
    sequences = run.problem.sequences
    require(len(sequences) > 1)
    index = max(range(len(sequences)), key=lambda i: len(sequences[i].k) * bool(len(sequences[i].q)))
    alone = run.variant([sequences[index]])
    together = run.verify(run.call(run.problem))
    result = run.verify(run.call(alone), f" of sequence {index}, run alone,", alone)
    if run.case.batch_invariant:
        start = sum(len(each.q) for each in sequences[:index])
        part = _rows(together, slice(start, start + len(sequences[index].q)))
        run.assert_identical(part, result, "depends on its neighbours", f"when sequence {index} runs alone")


def merge(run: CaseRun) -> None:
    """Merged halves equal the whole."""
    case, problem = run.case, run.problem
    sees_all = not case.causal or all(queries <= 1 for queries, _ in case.lengths)
    # Splitting the keys moves their positions, so only features that ignore positions may be on.
    in_effect = {name for name in features_on(case) if FEATURES[name].changes_result}
    require(case.return_lse and sees_all and in_effect <= {"soft_cap", "sinks", "key_ranges", "bias", *VARIANTS})
    cuts = [Random(case.seed + i).randint(0, len(each.k)) for i, each in enumerate(problem.sequences)]
    pairs = [(each, cut - cut % case.index_block) for each, cut in zip(problem.sequences, cuts, strict=True)]
    halves = [
        _cut(run, [each.part(keys=slice(cut)) for each, cut in pairs]),
        _cut(run, [each.part(keys=slice(cut, None)) for each, cut in pairs]),
    ]
    bound(run)
    # Each half takes half of the sink's weight, so both keep the same spec.
    sinks = None if problem.sinks is None else problem.sinks - math.log(2)
    parts: list[Any] = [x for half in halves for x in run.call(replace(half, sinks=sinks))]
    run.verify(attnlib.merge(*parts), " of merged halves")


def _cut(run: CaseRun, parts: list[SequenceValues]) -> Problem:
    """Parts that begin at different queries or keys cannot share one bias."""
    problem = run.variant(parts, bias_dims="s" + run.case.bias_dims.lstrip("s"))
    require(not run.case.bias or math.prod(problem.case.bias_shape) <= 2**26)
    return problem


def out(run: CaseRun) -> None:
    """Surplus rows of `q` are ignored, all of `out` is written, and nothing around it."""
    inputs = run.place(run.problem).with_spare_rows(3)
    attention, (rows, heads, width) = inputs.build(run.backend), inputs.q.shape
    attention.plan(inputs.batch())
    q = strided(torch.cat([inputs.q, inputs.q.new_full((3, heads, width), torch.nan)]), run.case.strides)
    margin = 0 if run.case.strides == "dense" else 2
    buffer = q.new_full((16 + len(q) + 144, heads + margin, run.case.v_dim), 77)
    target = buffer[16 : 16 + len(q), :heads].fill_(torch.nan)
    with run.guard_inputs(inputs):
        result = inputs.run(attention, q, target)
    run.verify(_rows((target, result[1]), slice(rows)), " written to out")
    target.fill_(77)
    if strays := int((buffer != 77).sum()):
        raise Violation("wrote outside out", f"{strays} elements around out were overwritten")


def repeat(run: CaseRun) -> None:
    """Repeats agree bit for bit, and a later call neither changes an earlier result nor reuses its options."""
    inputs = run.place(run.problem)
    attention = inputs.build(run.backend)
    attention.plan(inputs.batch())
    with run.guard_inputs(inputs):
        first = run.verify(inputs.run(attention))
        kept = first[0].clone(), None if first[1] is None else first[1].clone()
        for _ in range(2):
            run.assert_identical(kept, inputs.run(attention), "not repeatable", "when the same call is repeated")
    # The next layer: the same plan and addresses, and other values.
    fresh = generate(run.case, run.tested.device, run.problem.scales)
    for name, x in run.place(fresh).tensors().items():
        unexpanded(bits(inputs.tensors()[name])).copy_(unexpanded(bits(x)))
    run.verify(inputs.run(attention), " after new values at the same addresses", fresh)
    run.assert_identical(kept, first, "result overwritten", "after a later call: the backend reuses its memory")
    for change, problem in _similar_problems(run):
        run.verify(run.call(problem), f" after a call that differed only in {change}", problem)


def replan(run: CaseRun) -> None:
    """Plans and runs with no wait between them: the batch, the same in another order and on other pages, then less."""
    other = run.variant(run.problem.sequences[::-1], seed=run.case.seed + 1)
    *rest, (queries, keys) = other.lengths
    less = replace(run.case, lengths=(*rest, (queries, min(keys, queries + 16))))
    problems = [run.problem, other]
    if less.lengths != other.lengths and run.tested.admits(less):  # work that is left over from before would show
        problems.append(generate(less, run.tested.device))
    placed = [run.place(problem) for problem in problems]
    attention, batches, results = placed[0].build(run.backend), [inputs.batch() for inputs in placed], []
    for inputs, batch in zip(placed, batches, strict=True):
        attention.plan(batch)
        results.append(inputs.run(attention))
    for result, problem, nth in zip(results, problems, ("first", "second", "third"), strict=False):
        run.verify(result, f" of the {nth} plan", problem)


def refusal(run: CaseRun) -> None:
    """What lies outside the regions, or beyond its page table, is refused with one of attnlib's errors."""
    case = replace(run.case, lengths=run.case.lengths[:1], device_lengths=False)
    outside = [each for each in _one_field_changed(case) if each.has_spec and not run.tested.declares(each)]
    require(bool(outside) or case.phase == "decode")
    for each in Random(case.seed).sample(outside, min(len(outside), 3)):
        with suppress(attnlib.UnsupportedError):
            run.place(generate(each, run.tested.device)).call(run.backend)
            raise Violation("not refused", f"{each} lies outside the declared regions, and was not refused")
    if case.phase == "decode":
        inputs = run.place(generate(replace(case, lengths=((1, case.page_size + 1),)), run.tested.device))
        inputs.table = [[0]]
        with suppress(attnlib.InvalidInputError, attnlib.UnsupportedError):
            inputs.call(run.backend)
            raise Violation("not refused", "a KV length beyond its row of the page table was not refused")


def _one_field_changed(case: Case) -> Iterator[Case]:
    steps: list[dict[str, Any]] = [{"head_dim": size} for size in (case.head_dim + 1, 72, 80, 96, 264)]
    steps += [{"dtype": name} for name in ("float16", "bfloat16", "float32", "float64")]
    steps += [{name: True} for name in SWITCHES if name not in DECLARED or DECLARED[name].one_shot]
    steps += [{"causal": not case.causal}, *({name: value} for name, value in VALUED.items())]
    steps += [{"head_dim_v": 8}, {"latent": True}, {"top_k": 6}, {"top_k": 6, "index_block": 4}]
    steps += [{"heads": case.kv_heads * group} for group in (3, 7)]
    steps += [{"lengths": (pair,)} for pair in ((3, 2), (1, 0), (33, 33))]
    if case.phase == "decode":
        steps += [{"page_size": size} for size in (1, 16, 24)] + [{"phase": "prefill", "kv_dtype": None}]
        steps += [{"kv_dtype": name, "allow_fp8_query": False} for name in ("float8_e4m3fn", "float8_e5m2")]
    else:
        steps.append({"phase": "decode"})
    return (replace(case, **step) for step in steps)


def _similar_problems(run: CaseRun) -> Iterator[tuple[str, Problem]]:
    """Problems that differ in one option, to catch a cache whose key omits it. None needs another compilation."""
    case = run.case
    changes: list[dict[str, Any]] = [
        {name: value * 2} for name in ("scale", "soft_cap") if (value := getattr(case, name))
    ]
    changes += [{"sliding_window": case.sliding_window + 1}] if case.sliding_window else []
    changes += [{"kv_scales": "tensor" if case.kv_scales == "powers" else "powers"}] if case.kv_dtype else []
    changes.append({"lengths": tuple((queries, keys + 1) for queries, keys in case.lengths)})
    if run.tested.device.type == "cpu":
        changes.append({"causal": not case.causal})
    for change in changes:
        if run.tested.admits(near := replace(case, **change)):
            yield next(iter(change)), generate(near, run.tested.device)


def _rows(result: Result, rows: slice) -> Result:
    return result[0][rows], None if result[1] is None else result[1][rows]


PROPERTIES: dict[str, Callable[[CaseRun], None]] = {
    each.__name__: each
    for each in (bound, packed, pages, chunked, neighbours, merge, out, repeat, replan, graph, far_pages, refusal)
}


def check_property(run: CaseRun) -> None:
    """Check the case's property or, where that does not apply to it, the bound alone."""
    try:
        PROPERTIES[run.case.check](run)
    except Inapplicable:
        run.case = replace(run.case, check="bound")
        bound(run)
