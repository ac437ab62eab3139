import pytest

from tests.distributed.ranks import close_pools


@pytest.fixture(scope="module", autouse=True)
def _end_the_ranks():
    """gloo polls in a thread for each group, so ranks that lived on would take half of a core."""
    yield
    close_pools()
