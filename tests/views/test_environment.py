"""These fail when a name of IPython's moves, on which the search for the notebook relies."""

import sys
import types

import pytest

from nbtrain.views.hosts import environment
from tests.kernel import kernel


@pytest.mark.parametrize("imported", [["IPython"], ["IPython", "IPython.core.interactiveshell"]])
def test_there_is_no_shell_while_ipython_is_being_imported(monkeypatch, imported):
    monkeypatch.delitem(sys.modules, "IPython.core.interactiveshell", raising=False)
    for name in imported:
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    sys.modules["IPython"].get_ipython = lambda: pytest.fail("This imports, and may be refused.")
    environment.add_note(error := ValueError(), "a note")
    assert environment.shell() is None and error.__notes__ == ["a note"]


def test_a_kernel_has_the_names_that_are_looked_for(tmp_path):
    code = """
        import sys
        from nbtrain.views.hosts import environment
        print(environment.shell() is environment.kernel() is get_ipython())
        print(environment.cell_name(sys._getframe().f_code.co_filename).startswith("In["))
        print(bool(environment.cell_id()), hasattr(sys.stdout, "pub_thread"))
    """
    with kernel(tmp_path) as notebook:
        assert notebook.run(code).split() == ["True"] * 4
