"""The tables behind the tests of the rules that hold for every op (tests/contract).

Each module here is a family of ops, with two lists: `CASES` of `Case` and `BAD_CALLS` of `BadCall`. A test's id names
the family, so `-k attention` selects it.
"""

import importlib
import pkgutil

import pytest

_FAMILIES = {m.name: importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)}
CASES = [case for module in _FAMILIES.values() for case in module.CASES]
BAD_CALLS = [bad for module in _FAMILIES.values() for bad in module.BAD_CALLS]


def _each(parameter, table, wanted):
    rows = [(family, row) for family, module in _FAMILIES.items() for row in getattr(module, table) if wanted(row)]
    return pytest.mark.parametrize(parameter, [pytest.param(row, id=f"{family}-{row}") for family, row in rows])


each_case = _each("case", "CASES", lambda case: True)
each_writing_case = _each("case", "CASES", lambda case: case.written)
each_bad_argument = _each("bad", "BAD_CALLS", lambda bad: not bad.bad_value)
each_bad_value = _each("bad", "BAD_CALLS", lambda bad: bad.bad_value)
