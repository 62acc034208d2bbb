from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="session")
def shared():
    """Public data and cases that are kept beside the checkout, because their licences differ from ours."""
    folder = CHECKOUT.parent / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the reference data is not beside the checkout")
    return folder
