import os
from unittest import mock

import pytest

from lwt_server.options import Options


@pytest.fixture
def parse():
    """The options of `lwt serve` with these arguments, and no variables but these."""

    def parse(*arguments, **variables):
        with mock.patch.dict(os.environ, variables, clear=True):
            return Options.parse(list(map(str, arguments)))

    return parse


@pytest.fixture
def refused(parse):
    def refused(*arguments, **variables):
        with pytest.raises(Exception) as error:  # noqa: PT011
            parse(*arguments, **variables)
        assert error.typename in ("StartError", "BadParameter")
        return str(error.value)

    return refused
