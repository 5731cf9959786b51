import gallery
import pytest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working folder with a right and a wrong schedule in it."""
    monkeypatch.chdir(tmp_path)
    gallery.schedule("ring").save("ring.sched")
    gallery.schedule("dropped").save("wrong.sched")
    return tmp_path
