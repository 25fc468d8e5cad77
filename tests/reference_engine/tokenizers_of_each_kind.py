"""Small tokenizers that encode and decode as those of real checkpoints do."""

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE, Unigram
from transformers import PreTrainedTokenizerFast

from tests.reference_engine.conftest import TEMPLATE

SPECIAL = ["<unk>", "<s>", "</s>", "<|eot|>"]
WORDS = ["Hi", "red", "blue", "green"]


def _bpe(symbols, words, **options):
    """A model with these symbols, which merges each word from the left."""
    merges = list(dict.fromkeys((word[:i], word[i]) for word in words for i in range(1, len(word))))
    names = dict.fromkeys([*SPECIAL, *symbols, *map("".join, merges)])
    return BPE({name: i for i, name in enumerate(names)}, merges, **options)


def _byte_level():
    """As GPT-2's and Qwen's. Some tokens end or start inside a character, and offsets come without their spaces."""
    tokenizer = Tokenizer(
        _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), ["ĠâĤ", "¬a", "Ã©", *(f"Ġ{x}" for x in WORDS)])
    )
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    return tokenizer


def _sentencepiece(llama=True):
    """As Llama 2's, or as Gemma's, which puts no space before a text."""
    symbols = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁AHi?redblugn"]
    tokenizer = Tokenizer(_bpe(symbols, ["▁▁", *(f"▁{x}" for x in WORDS)], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * llama + [normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * llama)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def _metaspace():
    """SentencePiece without byte fallback, as XGLM's."""
    names = [*SPECIAL, *"▁AHi?redblugné€😀\n", "▁▁", *(f"▁{x}" for x in WORDS)]
    tokenizer = Tokenizer(Unigram([(name, -1.0) for name in names], unk_id=0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("</s> $A", special_tokens=[("</s>", 2)])
    return tokenizer


KINDS = {
    "byte-level": _byte_level,
    "sentencepiece": _sentencepiece,
    "sentencepiece without a prefix": lambda: _sentencepiece(llama=False),
    "metaspace": _metaspace,
}


def make(kind):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=KINDS[kind](),
        **dict(zip(["unk_token", "bos_token", "eos_token"], SPECIAL, strict=False)),
        extra_special_tokens=SPECIAL[3:],
        chat_template=TEMPLATE,
    )
    tokenizer.add_tokens(["<think>"])
    return tokenizer
