import ast
from pathlib import Path

import kvcache
from kvcache.state.page_store import PageStore

STATE = {"tier", "slot", "disk_slot", "busy", "lost", "published", "partial", "parked", "locks", "key"}


def test_only_the_page_store_changes_a_pages_state():
    writers = {
        file.stem
        for file in Path(kvcache.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr in STATE
        if ast.unparse(node.value) != "self"
    }
    assert writers == {PageStore.__module__.rpartition(".")[2]}
