"""The package's shape."""

import graphlib

import grimp

from lightning_mil import tasks


def test_no_modules_import_each_other():
    """Imports under ``TYPE_CHECKING`` and within functions count too."""
    graph = grimp.build_graph("lightning_mil", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def test_a_task_inherits_only_from_the_base():
    ours = [getattr(tasks, name) for name in tasks.__all__ if name != "BagTask"]
    assert {kind.__bases__ for kind in ours} == {(tasks.BagTask,)}
