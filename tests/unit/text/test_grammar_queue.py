"""The queue in front of the grammar compiler."""

import asyncio
import threading

from actors.engine.grammar import Grammars
from actors.requests import GenerateRequest, Grammar
from tests.unit.text.kit import byte_level, encoder
from tests.unit.text.test_threads import until


async def test_a_grammar_that_nobody_waits_for_any_more_is_not_compiled(tmp_path, monkeypatch):
    byte_level().save_pretrained(tmp_path)
    grammars, compiled, go_on, compile_ = (
        Grammars(tmp_path, encoder().info),
        [],
        threading.Event(),
        Grammars._compile,
    )

    def held_up(self, lark):
        compiled.append(lark[-2])
        go_on.wait(20)
        return compile_(self, lark)

    def ask(letter):
        request = GenerateRequest([5], 1, grammar=Grammar(f'start: "{letter}"', "response_format"))
        return asyncio.create_task(grammars.matcher(request))

    monkeypatch.setattr(Grammars, "_compile", held_up)
    running, dropped, leaving, staying = map(ask, "abcc")
    await until(lambda: compiled)
    for task in (running, dropped, leaving):
        task.cancel()
    await asyncio.wait([running, dropped, leaving])
    go_on.set()
    assert await staying and compiled == ["a", "c"]
    assert await ask("a") and await ask("b") and compiled == ["a", "c", "b"]
