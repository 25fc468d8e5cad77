from functools import cache

import pytest
import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from attnlib.reference_engine.kernels import kernels_for
from tests.reference_engine import models

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'bot:' if add_generation_prompt }}"


@pytest.fixture
def kernels():
    """The fused kernels: on the GPU if there is one, and otherwise in Triton's interpreter."""
    fused = pytest.importorskip("attnlib.reference_engine.kernels.fused")
    torch.manual_seed(0)
    on_gpu = models.DEVICE.type == "cuda"
    found = kernels_for(models.DEVICE) if on_gpu else fused.FusedKernels(use_pdl=False, hopper_sms=4)
    assert isinstance(found, fused.FusedKernels)
    return found


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a family's tiny checkpoint."""
    return cache(lambda family: models.save(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A tiny Llama with a chat template and a tokenizer of single bytes."""
    folder = models.save(tmp_path_factory.mktemp("chat"), "llama")
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"word{i}" for i in range(models.VOCAB - 257))]
    tokenizer = Tokenizer(BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", chat_template=TEMPLATE).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def llm(chat_model):
    return models.load(chat_model, skip_tokenizer_init=False)
