import gc

from mp_polarmask.garbage_collection import disable_garbage_collection


def test_nested_gc_context_keeps_garbage_collection_disabled():
    with disable_garbage_collection():
        with disable_garbage_collection():
            pass
        assert not gc.isenabled()
    assert gc.isenabled()
