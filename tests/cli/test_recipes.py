import tomllib
from pathlib import Path

import pytest
from support import CHECKOUT
from typer.testing import CliRunner

from rl_train_slime.cli import app
from rl_train_slime.errors import UserError
from rl_train_slime.recipes import load_recipe
from rl_train_slime.recipes.loader import differences


def output(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_the_version_is_the_packages():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    assert output("--version") == f"rl-train {project['version']}\n"


def test_a_printed_recipe_is_a_recipe_file():
    Path("mine.toml").write_text(output("recipes", "qwen-acecode"))
    assert differences(load_recipe("qwen-acecode"), load_recipe("mine.toml")) == {"name": ("qwen-acecode", "mine")}


def test_a_misspelt_recipe_names_the_nearest():
    with pytest.raises(UserError, match="Did you mean 'qwen3-oci'"):
        output("recipes", "qwen-oci")
