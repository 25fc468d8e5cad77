"""Functions that are called as SDPA or FlashAttention's `varlen` is, adapted to the signature of `Backend.prefill`."""

from collections.abc import Callable, Iterator
from inspect import Parameter, signature
from itertools import accumulate, groupby
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnlib.base.mask import Mask
from attnlib.errors import AttnlibError, InvalidInputError


class Convention:
    """Each of the function's options is found by its name, in any of the usual spellings."""

    name: str
    spellings: ClassVar[dict[str, tuple[str, ...]]]
    """By the name that `wrap` has for it. The first is the original's."""
    features: ClassVar[dict[str, str]]
    """What may be declared, and the option that it needs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        try:
            parameters = signature(function).parameters
        except ValueError:  # a built-in, such as SDPA itself
            parameters = None
        takes_any = parameters is None or any(each.kind is Parameter.VAR_KEYWORD for each in parameters.values())
        self.parameters = list(parameters or ())
        named = {option: [x for x in names if x in self.parameters] for option, names in self.spellings.items()}
        self.keywords = {
            option: (named[option] or names)[0]
            for option, names in self.spellings.items()
            if named[option] or takes_any
        }

    def narrow(self, region: dict[str, Any], features: set[str]) -> dict[str, Any]:
        """The region, without what the function has no option for. `features` were declared, and so must have one."""
        for feature in sorted(features - {"head_dim_v", "batch_invariant"}):
            if feature not in self.features:
                raise InvalidInputError(f"{self.name}= has no way to pass {feature}; use prefill= for that")
            if (option := self.features[feature]) not in self.keywords:
                names = " or ".join(self.spellings[option])
                raise InvalidInputError(f"{feature} is declared, but the {self.name} function takes no {names}")
        if not {"causal", "mask"} & self.keywords.keys():
            region = {"causal": (False,)} | region
            if len(set(region["causal"])) > 1:
                raise InvalidInputError(f"causal is declared both ways, but the {self.name} function takes no causal")
        return region if "scale" in self.keywords else region | {"scale": False}

    def call(self, *tensors: Any, **options: Any) -> Any:
        return self.function(
            *tensors, **{self.keywords[name]: x for name, x in options.items() if name in self.keywords}
        )


class Dense(Convention):
    """Over `[batch, heads, tokens, head_dim]`. Each run of sequences with equal lengths is one call."""

    name = "sdpa"
    spellings: ClassVar = {
        "causal": ("is_causal", "causal"),
        "scale": ("scale", "softmax_scale", "sm_scale"),
        "mask": ("attn_mask",),
        "grouped": ("enable_gqa",),
    }
    features: ClassVar = {"sliding_window": "mask"}

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        query_lens: list[int],
        kv_lens: list[int],
        *,
        causal: bool,
        scale: float,
        sliding_window: int | None = None,
    ) -> Tensor:
        out = q.new_zeros(*q.shape[:2], v.shape[2])
        options: dict[str, Any] = {"scale": scale}
        if (group := q.shape[1] // k.shape[1]) > 1 and "grouped" in self.keywords:
            options["grouped"] = True
        elif group > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        for count, rows, keys in _equal_runs(query_lens, kv_lens):
            dense = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in (q[rows], out[rows], k[keys], v[keys]))
            self._fill(*dense, mask=Mask(causal, sliding_window), options=options)
        return out

    def _fill(self, q: Tensor, out: Tensor, k: Tensor, v: Tensor, *, mask: Mask, options: dict[str, Any]) -> None:
        """SDPA aligns the first query with the first key, and a query that sees nothing may come out as NaN."""
        keys = k.shape[2]
        if mask.window_right is not None:
            q, out = (x[:, :, -keys - mask.window_right :] for x in (q, out))
        queries = q.shape[2]
        flag_is_enough = not mask.causal or (queries in (1, keys) and "causal" in self.keywords)
        if flag_is_enough and mask.sliding_window is None:
            result = self.call(q, k, v, causal=mask.causal and queries > 1, **options)
        elif "mask" in self.keywords:
            start, end = mask.key_range(torch.arange(keys - queries, keys, device=q.device)[:, None], keys)
            key = torch.arange(keys, device=q.device)
            result = self.call(q, k, v, causal=False, mask=(start <= key) & (key < end), **options)
        else:
            result = self.call(pad(q, (0, 0, keys - queries, 0)), k, v, causal=True, **options)
            result = _first(result)[:, :, keys - queries :]
        if (result := _first(result)).shape != out.shape or result.dtype != out.dtype:
            found, wanted = (f"{x.dtype} of shape {list(x.shape)}" for x in (result, out))
            raise AttnlibError(f"the sdpa function must return {wanted}, not {found}")
        out.copy_(result)


class Varlen(Convention):
    """Over packed `[tokens, heads, head_dim]`, with `cu_seqlens`."""

    name = "varlen"
    spellings: ClassVar = {
        "causal": ("causal", "is_causal"),
        "scale": ("softmax_scale", "sm_scale", "scale"),
        "soft_cap": ("softcap",),
        "sliding_window": ("window_size",),
        "alibi_slopes": ("alibi_slopes",),
        "return_lse": ("return_softmax_lse", "return_lse", "return_attn_probs"),
    }
    features: ClassVar = {
        "alibi": "alibi_slopes",
        **{name: name for name in ("soft_cap", "sliding_window", "return_lse")},
    }
    _LENGTHS = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, query_lens: list[int], kv_lens: list[int], **options: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        with_lse = options.get("return_lse")
        if not len(k):
            out = q.new_zeros(*q.shape[:2], v.shape[2])
            return (out, q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)) if with_lse else out
        given = {name: x for name, x in options.items() if x is not None and (x is not False or name == "causal")}
        if "sliding_window" in given:
            mask = Mask(options["causal"], given["sliding_window"])
            given["sliding_window"] = mask.window_left, mask.window_right
        starts = (q.new_tensor([0, *accumulate(lens)], dtype=torch.int32) for lens in (query_lens, kv_lens))
        lengths = [*starts, max(query_lens), max(kv_lens)]
        keywords = {self.keywords[name]: x for name, x in given.items() if name in self.keywords}
        if set(self._LENGTHS) <= set(self.parameters):  # forks order them differently
            result = self.function(q, k, v, **dict(zip(self._LENGTHS, lengths, strict=True)), **keywords)
        else:
            result = self.function(q, k, v, *lengths, **keywords)
        if not with_lse:
            return _first(result)
        if not isinstance(result, tuple) or len(result) < 2 or not isinstance(lse := result[1], Tensor):
            raise AttnlibError("the varlen function must return the output and the LSE, as [heads, tokens]")
        return result[0], lse.masked_fill(lse == torch.inf, -torch.inf).mT  # +inf is FlashAttention's for no keys


def _first(result: Any) -> Tensor:
    out = result[0] if isinstance(result, tuple) and result else result
    if not isinstance(out, Tensor):
        raise AttnlibError(f"the function must return a tensor, not {type(out).__name__}")
    return out


def _equal_runs(query_lens: list[int], kv_lens: list[int]) -> Iterator[tuple[int, slice, slice]]:
    """Of those with queries and keys: how many sequences, their queries and their keys."""
    row = key = 0
    for (queries, keys), run in groupby(zip(query_lens, kv_lens, strict=True)):
        count = len([*run])
        if queries and keys:
            yield count, slice(row, row + count * queries), slice(key, key + count * keys)
        row, key = row + count * queries, key + count * keys
