import gc
from collections import Counter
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


def pytest_collection_finish():
    # Spares every later collection the scan of Paddle, xDSL and the test cases.
    gc.freeze()
    gc.set_threshold(20_000)
