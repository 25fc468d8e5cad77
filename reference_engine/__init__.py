"""An inference engine on attnlib's public API alone, with vLLM's offline interface. It needs the `engine` extra."""

from attnlib.reference_engine.llm import LLM
from attnlib.reference_engine.outputs import CompletionOutput, Logprob, RequestOutput
from attnlib.reference_engine.params import SamplingParams, StructuredOutputsParams

__all__ = ["LLM", "CompletionOutput", "Logprob", "RequestOutput", "SamplingParams", "StructuredOutputsParams"]
