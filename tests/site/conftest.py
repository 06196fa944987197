"""These tests change the machine's units, hosts and keys, so only `make test-site` runs them."""

import pytest

from tests.site.production import ON_SITE

collect_ignore_glob = [] if ON_SITE else ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def only_on_site():
    if not ON_SITE:  # a file that is named on the command line is collected anyway
        pytest.fail("run this with make test-site TESTS=FILE", pytrace=False)
