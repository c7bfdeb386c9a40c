"""Reranking as scoring: each document is asked about, and "yes" is weighed against "no"."""

from collections.abc import Callable, Sequence

from actors.frontend.options import check_tokens
from actors.frontend.prompts import Encoder, Prompt
from actors.frontend.scoring import check_fits
from actors.frontend.tokenizer import Tokenizer
from actors.requests import CachePolicy, InvalidRequestError, ScoreRequest

_QUESTION = "Query: {query}\nDocument: {document}\nDoes the document answer the query? Answer Yes or No."


class Reranker:
    """Building one raises ValueError if a label is not one token."""

    def __init__(self, tokenizer: Tokenizer, template: str | None, yes: str | int, no: str | int) -> None:
        self._labels = [_label_token(tokenizer, yes, "yes_label"), _label_token(tokenizer, no, "no_label")]
        if self._labels[0] == self._labels[1]:
            raise ValueError("rerank.yes_label and rerank.no_label are the same token")
        # A template is the whole prompt, special tokens included. Only the bare question needs them added.
        self._bare = template is None and tokenizer.chat_template is None
        if self._bare:
            template = _QUESTION + "\nAnswer:\n"
        elif template is None:
            question = [{"role": "user", "content": _QUESTION}]
            template = tokenizer.render_chat(question, variables={"enable_thinking": False})
        head, _, self._tail = template.partition("{document}")
        # Tokenizers join a space to the word after it, so it has to go with the document.
        self._head = head.rstrip(" ")
        self._gap = head[len(self._head) :]

    def encode(
        self,
        encoder: Encoder,
        query: str,
        documents: Sequence[str],
        policy: Callable[[Prompt], CachePolicy],
        max_document_tokens: int | None = None,
    ) -> ScoreRequest:
        """Each item's scores are (yes, no). What precedes the document is computed once, and cached."""
        check_tokens(self._labels, encoder.info, "rerank")
        # Documents are often strangers' text, which must not be able to close the turn and answer itself.
        defuse = encoder.tokenizer.defuse
        query = defuse(query)
        head_text, tail_text = (text.replace("{query}", query) for text in (self._head, self._tail))
        head = encoder.tokens(head_text, "query", add_special_tokens=self._bare, must_fit=True)
        tail = encoder.tokens(tail_text, "query", must_fit=True)
        check_fits(encoder, "query", len(head) + len(tail))
        items = []
        for index, document in enumerate(documents):
            field = f"documents[{index}]"
            text, cut_at = self._gap + defuse(document), max_document_tokens
            tokens = encoder.tokens(text, field, must_fit=cut_at is None, cut_at=cut_at)
            items.append(tokens + encoder.tokens(tail, field, must_fit=True))
            if not head and not items[-1]:
                raise InvalidRequestError(field, "is empty and so is the query: there is nothing to score")
            check_fits(encoder, field, len(head) + len(items[-1]))
        return ScoreRequest(head, items, self._labels, apply_softmax=True, cache=policy(Prompt(head)))


def _label_token(tokenizer: Tokenizer, label: str | int, setting: str) -> int:
    tokens = tokenizer.encode(label) if isinstance(label, str) else [label]
    if len(tokens) != 1:
        raise ValueError(f"rerank.{setting} must be one token, and {label!r} is {len(tokens)}")
    return tokens[0]
