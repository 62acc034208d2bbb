"""The data sets that can be prepared, by name."""

from rl_train_slime.data.sources.apps import APPS
from rl_train_slime.data.sources.humaneval import HUMANEVAL
from rl_train_slime.data.sources.kodcode import KODCODE
from rl_train_slime.data.sources.mbpp import MBPP
from rl_train_slime.data.sources.oci import OCI
from rl_train_slime.data.sources.source import Source
from rl_train_slime.data.sources.tables import TABLE, VERL
from rl_train_slime.errors import UserError, did_you_mean

SOURCES = {source.name: source for source in (KODCODE, OCI, MBPP, HUMANEVAL, APPS, VERL, TABLE)}


def source_named(name: str) -> Source:
    if name not in SOURCES:
        raise UserError(
            f"There is no source '{name}'. {did_you_mean(name, SOURCES)} The choices are {', '.join(SOURCES)}. "
            "For a file of your own, use: table --from FILE."
        )
    return SOURCES[name]
