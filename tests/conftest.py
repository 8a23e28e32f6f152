import gc
from collections import Counter
from functools import partial
from uuid import uuid4

import pytest
from corpus import SHARED, case_named, need_shared


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """No test meets what another, or an earlier run, has compiled. The folder is made only if it is used."""
    monkeypatch.setenv("PIR_OPT_CACHE", str(tmp_path_factory.getbasetemp() / f"cache-{uuid4()}"))


@pytest.fixture
def case(request):
    return case_named(request.param)


@pytest.fixture
def shared():
    need_shared()
    return SHARED


def pytest_addoption(parser):
    parser.addoption("--sweep", action="store_true", help="run every case of the tests that are marked sweep")


def pytest_collection_modifyitems(config, items):
    counts, left_out = Counter(), set()
    for item in () if config.getoption("--sweep") else items:
        if mark := item.get_closest_marker("sweep"):
            if not mark.args or counts[item.function] % mark.args[0]:
                left_out.add(item)
            counts[item.function] += 1
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def in_one_large_frame(test):
    """CPython maps and unmaps memory whenever calls cross the end of a 16 KiB piece of its stack.

    Tracing a model does that all the time. The piece that holds this frame has room for all that it calls.
    """
    test()


in_one_large_frame.__code__ = in_one_large_frame.__code__.replace(co_stacksize=1 << 17)


def pytest_runtest_setup(item):
    item.runtest = partial(in_one_large_frame, item.runtest)


def pytest_collection_finish():
    # Spares every later collection the scan of Paddle, xDSL and the test cases.
    gc.freeze()
    gc.set_threshold(20_000)
