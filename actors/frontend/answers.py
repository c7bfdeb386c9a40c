"""Sorts an answer, as it arrives, into text and calls in any format. What only looked like a call is text."""

import json
import re
import secrets
import string
from collections import defaultdict

from actors.frontend.formats.arguments import beginnings, read_arguments, read_json
from actors.frontend.formats.escapes import mend_json
from actors.frontend.formats.reader import Reader, Reading, Trimmed
from actors.frontend.formats.table import (
    FORMATS,
    HARMONY,
    HARMONY_ENDS,
    HERMES,
    LLAMA,
    PYTHON_TAG,
    SHORT_ID,
    UNWRAPPED_QWEN,
    Format,
)
from actors.frontend.replies import Choice, ToolCall
from actors.frontend.shape import ReplyShape
from actors.frontend.tools import json_object

_BY_MARKER: defaultdict[str, list[Format]] = defaultdict(list)
for _form in (*FORMATS, UNWRAPPED_QWEN):
    if _form.marker:
        _BY_MARKER[_form.marker].append(_form)

_OBJECT_STARTS = tuple(f'{{ "{key}"' for key in ("name", "type", "arguments", "parameters"))
_OBJECT_HEADS = tuple(
    f'{{ {kind} "name" : "$name" , "{key}" :'
    for kind in ("", '"type" : "function" ,')
    for key in ("arguments", "parameters")
)
_HEADER_STARTS, _HEADER_END, _MAX_HEADER_CHARS = ("<|start|>", "<|channel|>"), "<|message|>", 256
_CHANNEL = re.compile(r"<\|channel\|>\w+")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class AnswerParser:
    def __init__(self, shape: ReplyShape, reader: Reader) -> None:
        self.out = Choice(0)  # Where the next text and calls go.
        self.calls = 0
        self.satisfied = False  # The only call that is wanted has been made.
        self._shape = shape
        self._reader = reader
        self._schemas = {tool.name: tool.parameters or {} for tool in shape.tools}
        self._ids: set[str] = set()
        self._text = Trimmed(self._write_text)
        self._has_text = False
        self._in_analysis = False
        self._in_harmony = shape.reasoning == HARMONY.reasoning

    @property
    def is_needed(self) -> bool:
        """Otherwise the answer can only be text."""
        return bool(self._schemas or self._in_harmony)

    def read(self, dropped: tuple[str, ...]) -> Reading[None]:
        """`dropped` are tags that mean nothing to the caller."""
        reader = self._reader
        markers = (*(_BY_MARKER if self._schemas else ()), *_HEADER_STARTS, *HARMONY_ENDS, *dropped)
        if (yield from reader.peek("to=functions.")):
            yield from self._harmony_message()
        elif self._schemas:
            yield from self._calls(LLAMA, 0)
        while not self.satisfied and (marker := (yield from reader.until(markers, self._text.write))):
            if marker in dropped or (self._in_harmony and marker in HARMONY_ENDS):
                reader.take(len(marker))
                self._in_analysis = False
            elif not (yield from self._markup(marker)):
                self._text.write(reader.take(len(marker)))
        if not self.satisfied:
            self._text.write(reader.text)
            self._text.flush()

    def _markup(self, marker: str) -> Reading[bool]:
        """Whether any text was taken."""
        if marker in _HEADER_STARTS:
            return (yield from self._harmony_message())
        for form in _BY_MARKER.get(marker, ()):
            if (yield from self._calls(form, len(marker))):
                return True
        return False

    def _calls(self, form: Format, at: int) -> Reading[bool]:
        """A run of calls, whose first begins at `at`. Models forget closing tags, so none is needed."""
        reader, before = self._reader, self.calls
        read_call = self._object_call if form.is_object else self._call
        if not (yield from read_call(form, at)):
            return False
        while self.calls > before and not self.satisfied:
            before = self.calls
            for closer in ("</tool_call>", ",", ";") if form.is_object else form.tail.splitlines():
                yield from self._skip_closer(closer)
            is_repeated = form.marker and form.marker in (form.separator or "")
            if (is_repeated and not form.is_object) or not (yield from read_call(form, 0)):
                for closer in ("]", "</tool_call>") if form.is_object else (form.close,):
                    yield from self._skip_closer(closer)
                yield from reader.skip_space()
        return True

    def _skip_closer(self, closer: str) -> Reading[None]:
        reader = self._reader
        if not (yield from reader.skip(closer)) and reader.ended:
            reader.text = "" if closer.strip().startswith(reader.text.strip()) else reader.text

    def _call(self, form: Format, at: int) -> Reading[bool]:
        reader = self._reader
        head = yield from reader.peek(form.head, at)
        if not head or (name := head.fields["$name"]) not in self._schemas:
            return False
        if not (yield from reader.peek_any(*beginnings(form), at=head.end)):
            return False
        reader.take(head.end)
        self._begin(name, head.fields.get("$id", ""))
        yield from read_arguments(reader, form, self._schemas[name], self._write_arguments)
        self.satisfied = self._shape.one_call
        return True

    def _object_call(self, _: Format, at: int) -> Reading[bool]:
        """If the name comes first, the arguments can be passed on as they come."""
        reader = self._reader
        if opener := (yield from reader.peek("[" if at else PYTHON_TAG, at)):
            at = opener.end
        if not (yield from reader.peek_any(*_OBJECT_STARTS, at=at)):
            return False
        head = yield from reader.peek_any(*_OBJECT_HEADS, at=at)
        if head and head.fields["$name"] in self._schemas and (yield from reader.peek("{", head.end)):
            reader.take(head.end)
            self._begin(head.fields["$name"])
            yield from read_arguments(reader, HERMES, {}, self._write_arguments)
            yield from read_json(reader, lambda _: None, depth=1)
            self.satisfied = self._shape.one_call
        else:
            opening, parts = reader.take(at), list[str]()
            yield from read_json(reader, parts.append, mend=str)
            self._whole_call(opening, "".join(parts))
        return True

    def _whole_call(self, opening: str, text: str) -> None:
        call = json_object(mend_json(text)) or {}
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
        if isinstance(arguments, str):
            arguments = json_object(mend_json(arguments))
        elif arguments is None and opening.strip():  # Without a tag, any object might have a name.
            arguments = {}
        if isinstance(name, str) and name in self._schemas and isinstance(arguments, dict):
            self._begin(name, str(call.get("id")))
            self._write_arguments(json.dumps(arguments, ensure_ascii=False))
            self.satisfied = self._shape.one_call
        else:
            self._text.write(opening + text)

    def _harmony_message(self) -> Reading[bool]:
        """A header, which has a channel and perhaps a recipient in either order, and a call's arguments."""
        reader = self._reader
        while (end := reader.text.find(_HEADER_END, 0, _MAX_HEADER_CHARS)) < 0:
            if reader.ended and self._in_harmony and len(reader.text) < _MAX_HEADER_CHARS:
                reader.text = ""
                return True
            if reader.ended or len(reader.text) >= _MAX_HEADER_CHARS:
                return False
            yield
        header, end = reader.text[:end], end + len(_HEADER_END)
        recipient = _RECIPIENT.search(header)
        if recipient and not (recipient[1] in self._schemas and (yield from reader.peek("{", end))):
            self._text.write(reader.take(end))
            return True
        begins_reply = not self._has_text and _CHANNEL.fullmatch(header)
        if not (recipient or self._in_harmony or begins_reply):  # Another model is only quoting a header.
            return False
        reader.take(end)
        self._text.flush()
        self._in_harmony, self._in_analysis = True, not recipient and "<|channel|>analysis" in header
        if recipient:
            self._begin(recipient[1])
            yield from read_arguments(reader, HARMONY, {}, self._write_arguments)
            self.satisfied = self._shape.one_call
        return True

    def _begin(self, name: str, own_id: str = "") -> None:
        # The white space before a call is the template's, which will write it again, or else the model's.
        if self._has_text and not self.calls and not self._shape.format.lead:
            self._text.flush()
        self._text.drop()
        self.out.add_call(ToolCall(self.calls, "", name, self._new_id(own_id)))
        self.calls += 1

    def _new_id(self, own_id: str) -> str:
        """The model's own if that is usable, since the template will write the id where the model did."""
        if not self._shape.format.short_ids:
            return f"call_{secrets.token_hex(12)}"
        if not SHORT_ID.fullmatch(own_id) or own_id in self._ids or own_id in self._shape.past_ids:
            own_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        self._ids.add(own_id)
        return own_id

    def _write_arguments(self, text: str) -> None:
        if text:
            self.out.add_call(ToolCall(self.calls - 1, text))

    def _write_text(self, text: str) -> None:
        if self._in_analysis:
            self.out.reasoning += text
        elif not (self._reader.ended and self._shape.must_call):  # What is left then is a call's beginning.
            self.out.text += text
            self._has_text = True
