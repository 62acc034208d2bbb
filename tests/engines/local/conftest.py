import sys

import pytest
from support import QWEN3

from rl_train_slime.data.rows import read_rows
from rl_train_slime.models.source import ModelSource
from rl_train_slime.rehearsal import stand_in


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    model = stand_in.tiny_model(ModelSource("qwen3", QWEN3, None), tmp_path_factory.mktemp("model") / "tiny")
    stand_in.build(model, read_rows("bundled:train"), sys.executable, seed=0)
    return model.location
