"""`run`, `prefill` and `decode` as custom ops, so that `torch.compile` passes through them and traces no backend."""

from collections.abc import Sequence
from itertools import count, islice
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.types import Number

from attnlib.base import checks
from attnlib.base.features import INPUTS, PER_QUERY
from attnlib.cache import KVCache
from attnlib.kernel import Call, Result
from attnlib.spec import FIELDS, Spec

# An op takes only tensors, numbers and text. So an `Attention` or a `Backend`, from the layers above, is a number.
_objects: WeakValueDictionary[int, Any] = WeakValueDictionary()
_handles = count()
# The compiler's own CUDA graphs cannot follow a new plan.
_OPAQUE: dict[str, Any] = {"mutates_args": (), "tags": (torch.Tag.cudagraph_unsafe,)}


def register(owner: object) -> int:
    handle = next(_handles)
    _objects[handle] = owner
    return handle


def _take_apart(cache: KVCache | None, k: Any, v: Tensor | None, width: int) -> tuple[Any, ...]:
    """A latent V travels as its width alone, because the compiler is free to copy a view."""
    if cache is None:
        return k, v, width, None, []
    return cache.k, None if cache.latent else cache.v, width, *cache._scales_for_op()


def trace_run(handle: int, call: Call, given_v: Tensor | None) -> Result:
    keys = _take_apart(call.cache, call.k, given_v, call.v.shape[-1])
    tensors = call.alibi_slopes, call.sinks, call.bias, call.indices
    out, lse = _run(handle, call.q, *keys, *tensors, call.return_lse)
    return out if call.out is None else call.out.copy_(out), lse if call.return_lse else None


@torch.library.custom_op("attnlib::run", **_OPAQUE)
def _run(
    handle: int,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    width: int,
    scales: Tensor | None,
    shared_scales: list[float],
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    bias: Tensor | None,
    indices: Tensor | None,
    return_lse: bool,
) -> tuple[Tensor, Tensor]:
    v = k[..., :width] if v is None else v
    cache = KVCache._reassemble(k, v, scales, shared_scales) if k.dim() == 4 else None
    if cache is not None:
        k, v = cache.k, cache.v
    call = Call(q, k, v, cache, alibi_slopes, sinks, None, return_lse, bias, indices)
    return _dense(*_objects[handle]._execute(call))


def trace_single(
    handle: int,
    q: Tensor,
    keys: dict[str, Any],
    width: int,
    batch: Sequence[Any],
    return_lse: bool,
    options: dict[str, Any],
) -> Tensor | tuple[Tensor, Tensor]:
    """`batch` holds `query_lens`, `kv_lens` and `page_table` as they were given. The op validates them when it runs."""
    kv, spec = _take_apart(keys.get("cache"), keys.get("k"), keys.get("v"), width), options.get("spec")
    # A whole spec travels as its fields, with a dot before each name. Values that are not numbers travel as text.
    given = {name: value for name, value in options.items() if name != "spec" and name not in INPUTS}
    if spec is not None:
        given |= {f".{name}": getattr(checks.instance("spec", spec, Spec), name) for name in FIELDS}
    numbers = {name: value for name, value in given.items() if isinstance(value, bool | int | float)}
    texts = [f"{name}={checks.show(value)}" for name, value in given.items() if name not in numbers]

    query_lens, kv_lens, table = batch
    rows = list(table) if isinstance(table, Sequence) else []
    if rows and isinstance(rows[0], Tensor):
        table, rows = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True), []
    lists = [list(x) if isinstance(x, Sequence) else [] for x in (query_lens, kv_lens, *rows)]
    tensors = [
        None if x is None or isinstance(x, Sequence) else torch.as_tensor(x) for x in (query_lens, kv_lens, table)
    ]
    counts = [-1 if x is None else len(each) for x, each in zip((query_lens, kv_lens, *rows), lists, strict=True)]
    for name in INPUTS:
        x = options.get(name)
        tensors.append(
            torch.as_tensor(x, device="cpu") if name in PER_QUERY and not isinstance(x, Tensor | None) else x
        )
    out, lse = _single(
        *(handle, q, *kv, tensors),
        *([n for each in lists for n in each], counts, " ".join([*numbers, *texts]), [*numbers.values()], return_lse),
    )
    return (out, lse) if return_lse else out


@torch.library.custom_op("attnlib::attend", **_OPAQUE)
def _single(
    handle: int,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    width: int,
    scales: Tensor | None,
    shared_scales: list[float],
    tensors: Sequence[Tensor | None],
    integers: list[int],
    counts: list[int],
    words: str,
    numbers: Sequence[Number],
    return_lse: bool,
) -> tuple[Tensor, Tensor]:
    """`counts` cuts `integers` into the two lists of lengths and the table's rows. -1 stands for `None`."""
    remaining = iter(integers)
    query_lens, kv_lens, *rows = (None if n < 0 else list(islice(remaining, n)) for n in counts)
    batch = [listed if x is None else x for x, listed in zip(tensors, (query_lens, kv_lens, rows), strict=False)]
    names, values = words.split(), {**checks.DTYPE_NAMES, "None": None}
    options: dict[str, Any] = dict(zip(names, numbers, strict=False))
    options |= {name: values.get(text, text) for name, text in (word.split("=", 1) for word in names[len(numbers) :])}
    if own := {name[1:]: options.pop(name) for name in list(options) if name.startswith(".")}:
        options["spec"] = Spec(**own)
    options |= dict(zip(INPUTS, tensors[3:], strict=True))
    v = k[..., :width] if v is None else v
    keys = {"cache": KVCache._reassemble(k, v, scales, shared_scales)} if shared_scales else {"k": k, "v": v}
    result = _objects[handle]._once(q, keys, *batch[:2], batch[2] if shared_scales else None, return_lse, options)
    return _dense(*result) if return_lse else _dense(result, None)


def _dense(out: Tensor, lse: Tensor | None) -> tuple[Tensor, Tensor]:
    return out.contiguous(), out.new_empty(0, dtype=torch.float32) if lse is None else lse.contiguous()


@_run.register_fake
@_single.register_fake
def _shapes(handle: int, q: Tensor, k: Tensor, v: Tensor | None, width: int, *rest: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:2], width), q.new_empty(q.shape[:2] if rest[-1] else 0, dtype=torch.float32)
