"""A backend bound to a spec: plan once per step, run once per layer."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, overload

import torch
from torch import Tensor

from attnlib.base import checks, memory, per_query
from attnlib.batch import Batch
from attnlib.cache import KVCache
from attnlib.errors import InvalidInputError, UnsupportedError
from attnlib.kernel import Call, GraphSupport, Kernel, Launcher, Limits, Plan, Result
from attnlib.runtime import bias_shapes, custom_op, planning, repeats
from attnlib.runtime.binding import Bound
from attnlib.runtime.planning import Bucket, CheckedBatch, Uploader
from attnlib.runtime.support import Support
from attnlib.spec import Phase, Spec


@dataclass
class _KernelState:
    """The kernel and latest plan of one graph bucket, or of the plain plans of one phase."""

    kernel: Kernel
    uploader: Uploader
    checked: CheckedBatch
    plan: Plan
    captured_size: int | None = None
    """The pages, or packed keys, of the smallest input that a graph has captured."""
    captured_biases: frozenset[torch.Size] = frozenset()
    repeat: repeats.Repeat | None = None
    """Of the last call under this plan that passed every check, and needed no copy or padding."""


class Attention:
    """Made by `Backend.build`. Layers with equal specs share one. Use it from one thread and one stream at a time."""

    def __init__(self, backend: Support, spec: Spec, limits: Limits, workspace: Tensor | None) -> None:
        self._backend, self._spec = backend, spec
        self.graph_support: GraphSupport = backend.graph_support(spec)
        self.workspace = _workspace(workspace, backend.workspace_bytes(spec, limits), spec.device)
        self._limits, self._latent, self._alignment = limits, spec.latent, backend.alignment
        self._cache_alignment = backend._cache_alignment(spec)
        # Making a device the current one takes time on the host, and only one of several needs it.
        several = spec.device.index is not None and torch.accelerator.device_count() > 1
        self._on_device: Any = torch.accelerator.device_index if several else nullcontext
        self._states: dict[tuple[Phase, Bucket | None], _KernelState] = {}
        self._current: _KernelState | None = None
        self._handle = custom_op.register(self)

    @property
    def backend(self) -> Any:
        """The `Backend` that built it. That class lies in a layer above, so it cannot be named here."""
        return self._backend

    @property
    def spec(self) -> Spec:
        return self._spec

    def __copy__(self) -> Self:
        """The same plan, with kernels and a workspace of its own: each `plan` rewrites those in place."""
        twin = type(self)(self._backend, self._spec, self._limits, None)
        if state := self._current:
            kv_lens = state.checked.kv_lens  # a device tensor may have changed since, and the plan holds its values
            kv_lens = state.plan.kv_lens[: len(kv_lens)] if isinstance(kv_lens, Tensor) else kv_lens
            values = {name: getattr(state.plan, name)[: len(x)] for name, x in state.checked.per_query.items()}
            twin._load(state.checked._replace(kv_lens=kv_lens, per_query=values))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        with torch.inference_mode(False):  # a later plan may rewrite its buffers outside inference mode
            twin.__setstate__(deepcopy(self.__dict__, memo))
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A deep copy needs a handle of its own, or its compiled runs would follow the original's plan."""
        self.__dict__.update(state)
        self._handle = custom_op.register(self)

    def plan(self, batch: Batch, graph: tuple[int, int, int] | None = None) -> None:
        """Set the batch for the `run` calls that follow.

        `graph=(seqs, tokens, max_query_len)` names a bucket: a `run` captured after it replays after any later plan
        for the same bucket. If this call refuses the batch, it leaves no plan, so `run` cannot use the previous one.
        """
        self._current = None
        batch = checks.instance("batch", batch, Batch)._current()
        checked = planning.check(batch, self._spec, self._limits, graph, self.graph_support)
        self._backend.require_lengths(self._spec, batch)
        self._load(checked)

    def _load(self, checked: CheckedBatch) -> None:
        key = checked.phase, checked.bucket
        state = self._states.get(key)
        if checked.bucket is not None:
            self._check_bucket(checked.bucket, checked.query_lens)
            if state is not None and state.captured_size is not None:
                _check_enough_keys(checked, state.captured_size)
                for shape in state.captured_biases:
                    bias_shapes.check(shape, self._spec, checked)
        uploader = state.uploader if state else Uploader(self._spec, self._limits)
        plan = uploader.upload(checked)
        if state is None:
            with torch.inference_mode(False):  # a later plan may update its buffers outside inference mode
                kernel = self._backend.kernel(self._spec, checked.phase, self._limits, self.workspace)
            state = _KernelState(kernel, uploader, checked, plan)
        state.checked, state.plan, state.repeat = checked, plan, None
        if plan.tokens and self._on_device is nullcontext:
            state.kernel.prepare(plan)
        elif plan.tokens:
            with self._on_device(self._spec.device.index):
                state.kernel.prepare(plan)
        self._current = self._states[key] = state

    @overload
    def run(
        self, q: Tensor, cache: KVCache | None = None, *, return_lse: Literal[False] = False, **tensors: Tensor | None
    ) -> Tensor: ...
    @overload
    def run(
        self, q: Tensor, cache: KVCache | None = None, *, return_lse: Literal[True], **tensors: Tensor | None
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def run(
        self, q: Tensor, cache: KVCache | None = None, *, return_lse: bool, **tensors: Tensor | None
    ) -> Tensor | tuple[Tensor, Tensor]: ...
    def run(  # type: ignore[misc]
        self,
        q: Tensor,
        cache: KVCache | None = None,
        *,
        k: Tensor | None = None,
        v: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
        indices: Tensor | None = None,
        out: Tensor | None = None,
        return_lse: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Attend with `q`, `[tokens, heads, head_dim]`, over `cache`, or over packed `k` and `v`, with no sync.

        A latent spec needs no `v`.
        """
        compiling, signature = torch.compiler.is_compiling(), None
        if not compiling and out is None and (state := self._current):
            keys, values = (cache.k, cache.v) if k is None and v is None and isinstance(cache, KVCache) else (k, v)
            fields = q, keys, values, cache, alibi_slopes, sinks, None, return_lse, bias, indices
            given, latent_v = tuple.__new__(Call, fields), True  # in half the time of `Call(...)`
            if self._latent:
                given, latent_v = repeats.as_latent(given, self._spec.head_dim_v)
            signature = repeats.signature_of(given, k is not None, self._alignment) if latent_v else None
            if (repeat := state.repeat) and signature == repeat.signature:
                if repeat.adjustments:
                    given = repeats.adjusted(given, repeat.adjustments)
                if self._on_device is nullcontext:
                    out, lse = state.kernel.run(state.plan, given)
                else:
                    with self._on_device(self._spec.device.index):
                        out, lse = state.kernel.run(state.plan, given)
                return (out, lse) if return_lse and lse is not None else out
        spec = self._spec
        checks.tensor("q", q, ("tokens", spec.num_heads, spec.head_dim), (spec.dtype,), spec.device)
        if out is not None:
            checks.tensor("out", out, (*q.shape[:2], spec.head_dim_v), (spec.dtype,), spec.device)
        given_v = v
        k, v = self._keys(cache, k, v)
        alibi_slopes = self._per_head("alibi_slopes", alibi_slopes, "alibi", spec.alibi)
        sinks = self._per_head("sinks", sinks, "sinks", spec.sinks)
        checks.goes_with("bias", bias, "bias", spec.bias)
        if bias is not None:
            dims = ("any",) * checks.instance("bias", bias, Tensor).dim()  # the plan decides its shape
            checks.tensor("bias", bias, dims, (torch.bool, *checks.FLOAT_DTYPES), spec.device)
        if indices is not None or spec.top_k:
            self._check_indices(indices, len(q))
        call = Call(q, k, v, cache, alibi_slopes, sinks, out, checks.flag("return_lse", return_lse), bias, indices)
        if compiling:
            out, lse = custom_op.trace_run(self._handle, call, given_v)
        elif out is not None and out.is_inference() and not torch.is_inference_mode_enabled():
            with torch.inference_mode():  # torch allows no other write to it
                out, lse = self._execute(call)
        else:
            out, lse = self._execute(call, signature)
        return out if lse is None else (out, lse)

    def bind(
        self, inputs: Sequence[Tensor], views: Sequence[Tensor], shape: Sequence[int]
    ) -> Callable[[Tensor, Tensor, Tensor], Tensor | None]:
        """`run` for Q, K and V in a model's own layout, in less of the host's time than making their views takes.

        `views` are the packed views of `inputs` that `run` would be given, and `shape` is the output's. The function
        returns `None`, and does nothing, after another `plan` or for tensors of other shapes, strides or dtypes.
        """
        if self._current is None:
            raise InvalidInputError("bind needs a plan: call plan(batch) first")
        return Bound(self, inputs, views, shape)

    def _launcher(self, q: Tensor, k: Tensor, v: Tensor) -> Launcher | None:
        """For tensors that `run` has just taken."""
        state = self._current
        if state is None or state.repeat is None or self._latent or len(q) > state.plan.tokens:
            return None
        launch = state.kernel._launcher(state.plan, q, k, v)
        if launch is None or self._on_device is nullcontext:
            return launch

        def on_device(*addresses: int) -> None:
            with self._on_device(self._spec.device.index):
                launch(*addresses)

        return on_device

    def _keys(self, cache: KVCache | None, k: Tensor | None, v: Tensor | None) -> tuple[Tensor, Tensor]:
        spec = self._spec
        if (cache is None) == (k is None and v is None):
            raise InvalidInputError("run takes either a cache, or k and v; write new keys with cache.write first")
        if cache is None:
            k = checks.tensor("k", k, ("keys", spec.num_kv_heads, spec.head_dim), (spec.dtype,), spec.device)
            if v is None and spec.latent:
                return k, k[..., : spec.head_dim_v]
            return k, checks.tensor("v", v, (*k.shape[:2], spec.head_dim_v), (spec.dtype,), spec.device)
        checks.instance("cache", cache, KVCache)
        found = cache.page_size, cache.num_kv_heads, cache.head_dim, cache.head_dim_v, cache.dtype, cache.device
        wanted = spec.page_size, spec.num_kv_heads, spec.head_dim, spec.head_dim_v, spec.kv_dtype, spec.device
        if found != wanted:
            names = "page_size", "num_kv_heads", "head_dim", "head_dim_v", "kv_dtype", "device"
            name, has, wants = next(each for each in zip(names, found, wanted, strict=True) if each[1] != each[2])
            raise InvalidInputError(f"the cache's {name} is {checks.show(has)}, but the spec's is {checks.show(wants)}")
        return cache.k, cache.v

    def _per_head(self, name: str, values: Tensor | None, field: str, declared: bool) -> Tensor | None:
        checks.goes_with(name, values, field, declared)
        if values is None:
            return None
        return checks.tensor(name, values, (self._spec.num_heads,), checks.FLOAT_DTYPES, self._spec.device)

    def _check_indices(self, indices: Tensor | None, rows: int) -> None:
        spec = self._spec
        if indices is None or spec.top_k is None:
            raise InvalidInputError(
                f"indices is {'missing' if indices is None else 'given'}, but the spec has top_k={spec.top_k}"
            )
        heads = (spec.num_kv_heads,) if checks.instance("indices", indices, Tensor).dim() > 2 else ()
        checks.tensor("indices", indices, (rows, *heads, spec.top_k), (torch.int32, torch.int64), spec.device)

    def _execute(self, call: Call, signature: repeats.Signature | None = None) -> Result:
        """The part of `run` that depends on the plan, and so hides from the compiler inside a custom op."""
        state = self._current
        if state is None:
            raise InvalidInputError("run needs a plan: call plan(batch) first")
        self._check_against(state, call)
        q, out, rows, alignment = call.q, call.out, state.plan.tokens, self._alignment
        surplus = len(q) > rows
        if out is None and (surplus or not rows):
            out = q.new_zeros(*q.shape[:2], self._spec.head_dim_v)
        target = out[:rows] if out is not None and surplus else out
        lse = None
        if rows:
            k, v = (x if call.cache else memory.aligned(x, alignment) for x in (call.k, call.v))
            if self._latent and (k is not call.k or v.stride() != k.stride() or v.data_ptr() != k.data_ptr()):
                v = k[..., : v.shape[-1]]
            indices = call.indices
            if indices is not None:
                indices = repeats.as_int32(indices[:rows] if surplus else indices)
                signature = None if indices.is_cpu else signature  # their values are checked on every call
            slopes, sinks = (x if x is None else repeats.as_float32(x) for x in (call.alibi_slopes, call.sinks))
            direct = target if target is not None and _writable(target, call, alignment) else None
            q = memory.aligned(q[:rows] if surplus else q, alignment)
            bias = (
                call.bias if call.bias is None or call.bias.dim() == 4 else call.bias[(None,) * (4 - call.bias.dim())]
            )
            ready = Call(q, k, v, call.cache, slopes, sinks, direct, call.return_lse, bias, indices)
            with self._on_device(q.device.index):
                result, lse = state.kernel.run(state.plan, ready)
            if signature and not (surplus or state.plan.graph):  # a capture must note the size of its cache
                state.repeat = repeats.repeat_of(signature, call, ready)
            if target is not None and result is not target:
                target.copy_(result)
            out = result if out is None else out
        assert out is not None
        if call.return_lse and (surplus or not rows):
            padded = q.new_full(call.q.shape[:2], -torch.inf, dtype=torch.float32)
            lse = padded if lse is None else torch.cat([lse, padded[rows:]])
        return out, lse if call.return_lse else None

    def _check_against(self, state: _KernelState, call: Call) -> None:
        checked, plan, cache = state.checked, state.plan, call.cache
        if (cache is None) != (plan.page_table is None):
            raise InvalidInputError(
                "the planned batch has a page_table, so run needs a cache"
                if cache is None
                else "run was given a cache, but the planned batch has no page_table"
            )
        if len(call.q) < plan.tokens:
            source = "the graph bucket has" if plan.graph else "query_lens add up to"
            raise InvalidInputError(f"q has {len(call.q)} rows, but {source} {plan.tokens}")
        _check_enough_keys(checked, len(call.k))
        exact_keys = cache is None and not plan.graph and len(call.k) != len(call.q)
        if exact_keys and checked.needed not in (None, len(call.k)):
            raise InvalidInputError(f"k has {len(call.k)} rows, but kv_lens add up to {checked.needed}")
        if call.out is not None and memory.overlaps_itself(call.out):
            raise InvalidInputError(f"out must not overlap itself, but has strides {call.out.stride()}")
        spec, alignment = self._spec, self._cache_alignment
        if call.bias is not None:
            bias_shapes.check(call.bias.shape, spec, checked)
        if call.indices is not None and call.indices.is_cpu and plan.host_kv_lens is not None:
            seqs = checked.extent[0]
            per_query.check_indices(call.indices, spec.index_block, checked.query_lens[:seqs], plan.host_kv_lens[:seqs])
        if self._latent and cache is not None:
            cache._check_latent()
        elif self._latent and not memory.leads(call.v, call.k):
            raise InvalidInputError("the spec is latent, so v must be left out or be the view k[..., :head_dim_v]")
        if cache is not None:
            cache._check_pages()
            if alignment > 1 and not (memory.is_aligned(cache.k, alignment) and memory.is_aligned(cache.v, alignment)):
                raise UnsupportedError(f"{self.backend.name} needs a cache aligned to {alignment} bytes in each stride")
            if cache.layout != spec.layout:
                spec = replace(spec, layout=cache.layout)
        if call.return_lse or spec is not self._spec:
            self._backend.require(spec, checked.phase, return_lse=call.return_lse)
        if plan.graph and call.q.is_cuda and torch.cuda.is_current_stream_capturing():
            state.captured_size = min(len(call.k), state.captured_size or len(call.k))
            if call.bias is not None:
                state.captured_biases |= {call.bias.shape}

    def _check_bucket(self, bucket: Bucket, query_lens: list[int]) -> None:
        uniform = query_lens == [bucket.max_query_len] * bucket.seqs and bucket.tokens == sum(query_lens)
        allowed = {
            "none": (False, "no graph buckets"),
            "decode": (uniform and bucket.max_query_len == 1, "only buckets (n, n, 1) with one query per sequence"),
            "uniform": (uniform, "only buckets (n, n * q, q) with q queries in every sequence"),
            "any": (True, ""),
        }
        fits, what = allowed[self.graph_support]
        if not fits:
            raise UnsupportedError(f"{self._backend.name} has graph_support={self.graph_support!r}: it takes {what}")

    def __repr__(self) -> str:
        return f"Attention({self._backend.name}: {self._spec})"


def _workspace(given: Tensor | None, size: int, device: torch.device) -> Tensor:
    if given is None:
        with torch.inference_mode(False):
            return torch.empty(size, dtype=torch.uint8, device=device)
    checks.tensor("workspace", given, ("bytes",), (torch.uint8,), device)
    if len(given) < size or not memory.is_aligned(given, 16):
        raise InvalidInputError(f"workspace must be {size} or more dense bytes, 16-byte aligned; it has {len(given)}")
    if not given.is_inference():
        return given
    with torch.inference_mode(False):  # the same memory, which kernels can then write to in any mode
        alias = torch.empty(0, dtype=torch.uint8, device=device)
        return alias.set_(given.untyped_storage(), given.storage_offset(), given.shape, (1,))


def _check_enough_keys(checked: CheckedBatch, available: int) -> None:
    if checked.needed is None or checked.needed <= available:
        return
    if checked.page_table is None:
        raise InvalidInputError(f"k has {available} rows, but kv_lens add up to {checked.needed}")
    raise InvalidInputError(f"page_table holds page {checked.needed - 1}, but the cache has pages 0 to {available - 1}")


def _writable(out: Tensor, call: Call, alignment: int) -> bool:
    """Whether a kernel may write straight into `out`: not if it could overwrite inputs that are still being read."""
    inputs = [x.untyped_storage().data_ptr() for x in (call.q, call.k, call.v, call.bias) if x is not None]
    return out.untyped_storage().data_ptr() not in inputs and memory.is_aligned(out, alignment)
