"""Problem packages in Kattis's format, which ICPC contests and DOMjudge use too: legacy, and 2023-07 and later."""

from dataclasses import replace

from rl_train_slime.data.prompts import fenced
from rl_train_slime.data.reading.records import Record
from rl_train_slime.data.sources import contests
from rl_train_slime.data.sources.contests import Case
from rl_train_slime.data.sources.kattis.judging import judging_of
from rl_train_slime.data.sources.kattis.package import Package, Unsupported, read_packages
from rl_train_slime.data.sources.kattis.statement import statement_of
from rl_train_slime.data.sources.source import Columns, Problem, Source
from rl_train_slime.sandbox.programs.languages import LANGUAGES


def _convert(record: Record, _: Columns) -> Problem:
    if not isinstance(package := record.values.get("package"), Package):
        raise ValueError("it is not a problem package")
    try:
        return _to_problem(package)
    except Unsupported as reason:
        return contests.unusable("", str(reason))
    except OSError as error:
        raise ValueError(f"{error.filename} cannot be read: {error.strerror}") from None


def _to_problem(package: Package) -> Problem:
    statement = statement_of(package)
    samples, secret = package.cases("sample"), package.cases("secret")
    every = [*samples, *secret]
    judging = judging_of(package, statement, {each.args for each in every})
    takes_args = "checker" in judging or package.is_interactive
    # A package may have gigabytes of cases, so those that cannot fit are never read.
    kept = [every[at] for at in contests.cases_that_fit([each.size for each in every], len(samples))]
    read = package.read_data
    cases = [Case(read(each.input), read(each.answer), each.args if takes_args else ()) for each in kept]
    problem = contests.contest_problem(
        statement,
        cases[: len(samples)],
        cases[len(samples) :],
        judging,
        shown=_interactions(package) if package.is_interactive else contests.show_examples(package.shown_samples()),
        reference=_reference(package),
        metadata={"licence": package.config.get("license"), contests.CASES_LEFT_OUT: len(every) - len(kept)},
    )
    return replace(problem, family=str(package.config.get("uuid") or ""))


def _interactions(package: Package) -> list[str]:
    files = sorted((package.folder / "data/sample").glob("*.interaction"))
    return [
        f"Example interaction {number}, where < marks what you read and > what you write:\n"
        + fenced(package.read_text(file), "")
        for number, file in enumerate(files, start=1)
    ]


def _reference(package: Package) -> str:
    accepted = [file for file in package.entries(package.folder / "submissions/accepted") if file.is_file()]
    python, cpp = (
        [package.read_source(file) for file in accepted if file.name.endswith(LANGUAGES[name].suffixes)]
        for name in ("python", "cpp")
    )
    return contests.choose_reference(python, cpp)


KATTIS = Source(
    "kattis", _convert, Columns(("statement",), ("data",)), reward=contests.REWARD, read_folder=read_packages
)
