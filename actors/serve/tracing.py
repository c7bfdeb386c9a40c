"""The id of the request being served, which follows it from the ingress into a replica and into logs."""

import logging
from contextvars import ContextVar
from functools import cache
from typing import Any

REQUEST_ID: ContextVar[str] = ContextVar("request_id", default="")

_OWN_LOGGERS = ("actors.", "cluster.", "kvcache.", "router.")


@cache
def log_request_ids() -> None:
    """From now on, a line that Saltern logs on behalf of a request begins with its id."""
    make_record = logging.getLogRecordFactory()

    def make_with_id(name: str | None, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(name, *args, **kwargs)
        if (request_id := REQUEST_ID.get()) and name and name.startswith(_OWN_LOGGERS):
            record.msg, record.args = f"[{request_id}] {record.getMessage()}", ()
        return record

    logging.setLogRecordFactory(make_with_id)
