"""Turns a missing, old or too different transformers into one sentence."""

OLDEST = (5, 17)
NEWEST_TESTED = "5.27.1"
_REMEDY = f"pip install 'transformers>={OLDEST[0]}.{OLDEST[1]}'"

try:
    from transformers import __version__
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise ModuleNotFoundError(f"ex_kernels.transformers needs transformers: {_REMEDY}", name=error.name) from None

if tuple(int(part) for part in __version__.split(".")[:2]) < OLDEST:
    raise ImportError(f"ex_kernels.transformers cannot use transformers {__version__}: {_REMEDY}")


def lacks(error: ImportError) -> ImportError:
    remedy = f"pip install 'transformers=={NEWEST_TESTED}'"
    return ImportError(f"ex_kernels.transformers cannot use transformers {__version__} ({error}): {remedy}")
