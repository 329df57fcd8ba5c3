import collections
import gc
import os
import traceback

import pytest
from hypothesis import settings

os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side
if hasattr(os, "SCHED_BATCH"):  # or, with more ranks than cores, gloo's threads preempt those whose locks they spin on
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `in_ci(*words)`, a case is left to --full unless its id holds one of the words.

    If a word fits no case, as after a renaming, all the cases of that test stay in CI.
    """
    tables = collections.defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("in_ci"):
            tables[item.function, marker.args].append(item)
    for (_, words), cases in tables.items():
        if all(any(word in case.callspec.id for case in cases) for word in words):
            for case in cases:
                if not any(word in case.callspec.id for word in words):
                    case.add_marker("full")


def pytest_collection_finish():
    gc.freeze()  # or each full collection of garbage walks through all that was imported


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """In a copy without the extensions, a test is skipped if it fails because it has asked for one."""
    try:
        return (yield)
    except Exception as error:
        from helpers import skip_if_an_extension_is_missing  # which imports torch, and so comes after OMP_NUM_THREADS

        skip_if_an_extension_is_missing("".join(traceback.format_exception(error)))
        raise


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    os.environ["FLATLM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("datasets"))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
