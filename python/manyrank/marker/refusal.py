"""The failure of a marked test that cannot be run faithfully."""

import pytest


class Refusal(pytest.fail.Exception):  # type: ignore[name-defined, misc]
    """It says nothing of the code under test, so an xfail mark does not excuse it."""

    def __init__(self, text: str) -> None:
        super().__init__(text, pytrace=False)
