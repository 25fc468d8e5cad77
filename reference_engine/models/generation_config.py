"""The sampling defaults of a `generation_config.json`, which apply only on request."""

import json
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from attnlib import InvalidInputError, UnsupportedError
from attnlib.reference_engine.params import SamplingParams

_log = logging.getLogger("attnlib")

# Settings that change which tokens come, each with the value that does not.
_APPLIED = {
    "do_sample": True,
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "max_new_tokens": None,
    "skip_special_tokens": True,
}
_LACKED = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"], 0),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "top_h"]),
    **dict.fromkeys(["penalty_alpha", "watermarking_config"]),
}


class SamplingDefaults(NamedTuple):
    fields: dict[str, Any]
    """Of `SamplingParams`, for a request that leaves them out."""
    max_tokens: int | None
    """The most that a request to the server gets. Only the user's own `max_new_tokens` sets it, as in vLLM."""


def sampling_defaults(source: str, settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> SamplingDefaults:
    """`settings` is the file that `source` names, or the checkpoint's own if that is `"auto"` or `"vllm"`."""
    if unknown := overrides.keys() - _APPLIED.keys():
        raise UnsupportedError(
            f"override_generation_config does not support {min(map(str, unknown))}; it takes {', '.join(_APPLIED)}"
        )
    used = {name: value for name, value in settings.items() if name in _APPLIED and source != "vllm"}
    if overrides.get("temperature") is not None:
        used.pop("do_sample", None)
    used |= overrides
    fields = {name.replace("_new_", "_"): value for name, value in used.items() if value is not None}
    if fields.pop("do_sample", None) is False:
        fields["temperature"] = 0
    try:
        SamplingParams(**fields)
    except InvalidInputError as error:
        raise InvalidInputError(f"the generation config cannot be applied: {error}") from None

    notes = []
    if source == "vllm" and (unused := _listed({x: settings[x] for x in settings if x not in used}, _APPLIED)):
        notes.append(f"{unused}, which only --generation-config auto applies")
    if lacked := _listed(settings, _LACKED):
        notes.append(f"{lacked}, which the engine cannot apply")
    if notes:
        _log.warning("generation_config.json sets %s", "; and ".join(notes))
    own = source not in ("auto", "vllm") or "max_new_tokens" in overrides
    return SamplingDefaults(fields, fields.get("max_tokens") if own else None)


def _listed(settings: Mapping[str, Any], neutral: Mapping[str, object]) -> str:
    changed = [name for name, off in neutral.items() if settings.get(name) not in (None, [], off)]
    return ", ".join(f"{name}={json.dumps(settings[name]):.40}" for name in changed)
