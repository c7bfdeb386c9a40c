"""The ids that outlets give their jobs."""

from itertools import count

from actors.engine.outlets import Outlet


async def test_ids_fit_a_row_and_differ_however_many_outlets_have_come_and_gone(monkeypatch):
    outlets = [Outlet(print)]
    monkeypatch.setattr(Outlet, "_numbers", count(outlets[0].number + 2**23 - 1))
    outlets += [Outlet(print) for _ in range(3)]
    ids = {outlet.job_id(7) for outlet in outlets}
    assert len(ids) == 4 and max(ids) < 2**63
