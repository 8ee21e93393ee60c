import pytest

from testing.certificates import issue, make_authority


@pytest.fixture(scope="package")
def authority(tmp_path_factory):
    return make_authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="package")
def certificates(authority, tmp_path_factory):
    return issue(authority, tmp_path_factory.mktemp("tls"))
