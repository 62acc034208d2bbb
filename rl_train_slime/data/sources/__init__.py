"""The data sets that can be prepared, by name."""

from rl_train_slime.data.sources.acecode import ACECODE
from rl_train_slime.data.sources.apps import APPS
from rl_train_slime.data.sources.coder1 import CODER1
from rl_train_slime.data.sources.countdown import COUNTDOWN
from rl_train_slime.data.sources.gsm8k import GSM8K
from rl_train_slime.data.sources.humaneval import HUMANEVAL
from rl_train_slime.data.sources.kodcode import KODCODE
from rl_train_slime.data.sources.math500 import MATH500
from rl_train_slime.data.sources.mbpp import MBPP
from rl_train_slime.data.sources.oci import OCI
from rl_train_slime.data.sources.olympiadbench import OLYMPIADBENCH
from rl_train_slime.data.sources.source import Source
from rl_train_slime.data.sources.tables import TABLE, VERL
from rl_train_slime.data.sources.truthrl import TRUTHRL
from rl_train_slime.data.sources.uspto import USPTO
from rl_train_slime.errors import UserError, did_you_mean

# Where two would take the same row, the one that is more likely to be meant comes later.
_OF_CODE = (CODER1, KODCODE, OCI, ACECODE, MBPP, HUMANEVAL, APPS)
_OF_ANSWERS = (TRUTHRL, MATH500, OLYMPIADBENCH, GSM8K, COUNTDOWN, USPTO)
SOURCES = {source.name: source for source in (*_OF_CODE, *_OF_ANSWERS, VERL, TABLE)}


def source_named(name: str) -> Source:
    if name not in SOURCES:
        raise UserError(
            f"There is no source '{name}'. {did_you_mean(name, SOURCES)} The choices are {', '.join(SOURCES)}. "
            "For a file of your own, use: table --from FILE."
        )
    return SOURCES[name]
