import shutil

import pytest

from tests.reference_engine import models
from tests.reference_engine.server.servers import CONTEXT


@pytest.fixture(scope="session")
def long_model(chat_model, tmp_path_factory):
    """The tiny chat model, with room for a request that outlasts any test."""
    folder = shutil.copytree(chat_model, tmp_path_factory.mktemp("long"), dirs_exist_ok=True)
    models.config("llama", max_position_embeddings=CONTEXT).save_pretrained(folder)
    return folder
