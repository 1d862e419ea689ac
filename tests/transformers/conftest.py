import logging

import pytest


@pytest.fixture(autouse=True)
def _fresh_log():
    from ex_kernels.transformers import common  # here, since the tests skip themselves without transformers

    logging.getLogger("ex_kernels").setLevel(logging.NOTSET)  # the examples raise it
    common.note.cache_clear()
