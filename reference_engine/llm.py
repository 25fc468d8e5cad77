"""vLLM's offline interface: load a model, then `generate` or `chat`."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeAlias

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from attnlib import AttnlibError, Backend, Explanation, InvalidInputError, Spec
from attnlib.reference_engine import validation, vllm_arguments
from attnlib.reference_engine.config import EngineConfig
from attnlib.reference_engine.distributed import under_torchrun
from attnlib.reference_engine.engine import NOT_FINITE, Engine
from attnlib.reference_engine.execution import workers
from attnlib.reference_engine.execution.loader import ModelLoader
from attnlib.reference_engine.models.generation_config import sampling_defaults
from attnlib.reference_engine.outputs import RequestOutput
from attnlib.reference_engine.params import SamplingParams
from attnlib.reference_engine.scheduling.admission import Admission
from attnlib.reference_engine.scheduling.drafts import Drafter
from attnlib.reference_engine.scheduling.page_pool import PagePool
from attnlib.reference_engine.scheduling.page_tables import PageTables
from attnlib.reference_engine.scheduling.scheduler import Scheduler
from attnlib.reference_engine.text.chat_template import load_template
from attnlib.reference_engine.text.images import Image
from attnlib.reference_engine.text.prompts import Encoded, Encoder

Prompt: TypeAlias = str | Mapping[str, Any]
Conversation: TypeAlias = Sequence[Mapping[str, Any]]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
Encode: TypeAlias = Callable[[Any], tuple[Encoded, tuple[Image, ...]]]


class LLM:
    """A model from the hub or a folder, with a paged KV cache and continuous batching.

    `backend` is a name, `"auto"`, or a `Backend` such as `attnlib.wrap` returns. It is chosen before weights load.
    `others` takes vLLM's other arguments, where they ask for nothing or are another name for one of these.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        backend: str | Backend = "auto",
        dtype: str | torch.dtype = "auto",
        kv_cache_dtype: str = "auto",
        max_model_len: int | None = None,
        page_size: int | None = None,
        num_pages: int | None = None,
        tensor_parallel_size: int = 1,
        load_format: str = "auto",
        skip_tokenizer_init: bool = False,
        gpu_memory_utilization: float = 0.9,
        max_num_seqs: int = 256,
        max_num_batched_tokens: int | None = None,
        enforce_eager: bool = False,
        seed: int | None = None,
        trust_remote_code: bool = False,
        device: str | torch.device | None = None,
        enable_prefix_caching: bool = True,
        revision: str | None = None,
        download_dir: str | os.PathLike[str] | None = None,
        hf_token: str | bool | None = None,
        quantization: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        tokenizer_revision: str | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        generation_config: str | os.PathLike[str] = "vllm",
        override_generation_config: Mapping[str, Any] | None = None,
        speculative_config: Mapping[str, Any] | None = None,
        limit_mm_per_prompt: Mapping[str, int] | None = None,
        mm_processor_kwargs: Mapping[str, int] | None = None,
        language_model_only: bool = False,
        **others: Any,
    ) -> None:
        config = EngineConfig(vllm_arguments.resolve(locals(), LLM.__init__.__kwdefaults__ or {}, others))
        self._chat_template = config.chat_template and load_template(config.chat_template)
        loader = ModelLoader(config)
        checkpoint, attention = loader.checkpoint, loader.attention
        self.device, self.dtype = config.device, loader.dtype
        self.max_model_len, self.page_size = loader.max_model_len, attention.page_size
        self.backends: dict[Spec, Backend] = attention.backends
        """The backend that runs each kind of layer."""
        self._tokenizer = (
            None if config.skip_tokenizer else checkpoint.tokenizer(config.tokenizer, config.tokenizer_revision)
        )
        self._images = loader.images
        source, settings = config.generation_config, checkpoint.generation_settings()
        end_tokens = checkpoint.end_tokens(self._tokenizer, settings)
        if source not in ("auto", "vllm"):
            settings = checkpoint.generation_settings(source)
            end_tokens |= checkpoint.end_tokens(None, settings)
        self.sampling_defaults = sampling_defaults(source, settings or {}, config.generation_overrides)
        self._lock, self._closed = threading.Lock(), False
        self._peers = workers.join_torchrun(config) if under_torchrun(config.tp_size) else None
        self._workers = workers.Workers(config) if config.tp_size > 1 and not self._peers else None
        try:
            runner, self.num_pages = loader.load(self._workers.connect() if self._workers else self._peers)
        except BaseException:
            if self._workers:
                self._workers.stop()
            raise

        pool = PagePool(self.num_pages * len(attention.masks), self.page_size)
        tables = PageTables(pool, attention.masks, config.max_tokens, config.prefix_caching)
        admission = Admission(
            self._tokenizer,
            vocab_size=runner.vocab_size,
            max_model_len=self.max_model_len,
            capacity=tables.capacity,
            end_tokens=end_tokens,
            seed=config.seed,
            max_span=config.max_tokens,
            prefix_lm=loader.prefix_lm,
            whole_images=attention.allows("spans"),
        )
        # A layer that attends within chunks counts keys by their slots, which match positions only along a chain.
        branches = not any(spec.key_ranges for spec in attention.layers)
        drafter = Drafter(config.speculation, tables, branches) if config.speculation else None
        self.engine = Engine(runner, Scheduler(tables, config.max_seqs), admission, drafter)

    def close(self) -> None:
        """Stop the workers and free the KV cache. The engine takes no more requests."""
        with self._lock:
            self._closed = True
            if self._workers:
                self._workers.stop()
            self.engine.admission.close()
            self.engine.runner.graphs = None
            self.engine.runner.attention.caches.clear()

    @cached_property
    def explanations(self) -> list[Explanation]:
        """Why each kind of layer runs on its backend. Empty if a `Backend` was passed, since nothing was chosen."""
        return self.engine.runner.attention.explain()

    def get_tokenizer(self) -> Any:
        """The model's tokenizer from transformers."""
        if self._tokenizer is None:
            raise InvalidInputError('skip_tokenizer_init is set, so a prompt must be {"prompt_token_ids": [...]}')
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses, which `generation_config` decides."""
        return SamplingParams(**self.sampling_defaults.fields)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        **others: Any,
    ) -> list[RequestOutput]:
        """Complete each prompt, which is text or `{"prompt_token_ids": [...]}`. Results keep the prompts' order.

        A prompt with images is `{"prompt": ..., "multi_modal_data": {"image": ...}}`.
        """
        _check_neutral(others)
        given = [prompts] if isinstance(prompts, str | Mapping) else validation.listed("prompts", prompts, "prompts")
        return self._run(given, self._encoder().prompt, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, a list of `{"role": ..., "content": ...}`, or each of a list of them."""
        _check_neutral(others)
        given = validation.listed("messages", messages, "messages")
        conversations = given if given and not isinstance(given[0], Mapping) else [given]
        options = {
            "chat_template": self._chat_template if chat_template is None else chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        encode = partial(self._encoder().chat, options)
        return self._run(conversations, encode, sampling_params, use_tqdm, reply=not options["continue_final_message"])

    def _encoder(self) -> Encoder:
        return Encoder(self.get_tokenizer, self.max_model_len, self._images)

    def _run(
        self, prompts: list[Any], encode: Encode, params: Params, show: bool, reply: bool = False
    ) -> list[RequestOutput]:
        params = self.get_default_sampling_params() if params is None else params
        work = partial(self._complete, prompts, encode, _per_prompt(params, len(prompts)), show, reply)
        with self._lock:
            if self._closed:
                raise InvalidInputError("this LLM has been closed")
            # Under torchrun every rank makes this call, and gets rank 0's outcome.
            return workers.lead_or_follow(self._peers, self.engine.runner, work) if self._peers else work()

    def _complete(
        self, prompts: list[Any], encode: Encode, each: list[SamplingParams], show: bool, reply: bool
    ) -> list[RequestOutput]:
        requests, matchers = [], dict[object, Any]()
        for i, prompt in enumerate(prompts):
            try:
                (text, tokens), images = encode(prompt)
                requests.append(self.engine.admission.sequences(tokens, each[i], text, reply, matchers, images))
            except InvalidInputError as error:
                raise InvalidInputError(f"request {i}: {error}" if len(prompts) > 1 else str(error)) from None
        try:  # queue them only now that all are valid
            self.engine.scheduler.waiting += chain.from_iterable(requests)
            results, completions = [first.request for first, *_ in requests], sum(map(len, requests))
            requests.clear()  # so that each sequence is dropped when it ends
            self._drain(completions, show)
        except BaseException:
            self.engine.clear()
            raise
        return results

    def _drain(self, completions: int, show: bool) -> None:
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, disable=not show) as progress:
            task = progress.add_task("Generating", total=completions)
            while self.engine.busy:
                if ended := [sequence.output for sequence in self.engine.step() if sequence.output.finish_reason]:
                    progress.advance(task, len(ended))
                    if any(output.stop_reason is NOT_FINITE for output in ended):
                        raise AttnlibError(NOT_FINITE)


def _check_neutral(arguments: Mapping[str, object]) -> None:
    for name, value in arguments.items():
        vllm_arguments.check(vllm_arguments.CALL, name, value)


def _per_prompt(params: Params, prompts: int) -> list[SamplingParams]:
    if isinstance(params, SamplingParams):
        return [params] * prompts
    each = validation.listed("sampling_params", params, "SamplingParams, or a single one")
    if not all(isinstance(one, SamplingParams) for one in each):
        validation.refuse("sampling_params", "a list of SamplingParams, or a single one", params)
    if len(each) != prompts:
        raise InvalidInputError(f"there are {prompts} prompts, but sampling_params has {len(each)} entries")
    return each
