"""From a request to a job, refusing at once what the engine could never finish."""

from collections.abc import Sequence

from actors.engine.generation import Generation
from actors.engine.job import Job
from actors.engine.scoring import scoring_job
from actors.requests import GenerateRequest, InvalidRequestError, Request, ScoreRequest
from kvcache import MemoryPlan, namespace_key


class Intake:
    """Touches no shared state, so the hashing is done on the caller's thread."""

    def __init__(self, plan: MemoryPlan, fingerprint: str, vocab_size: int, max_num_tokens: int) -> None:
        self._plan = plan
        self._fingerprint = fingerprint
        self._vocab_size = vocab_size
        self._max_num_tokens = max_num_tokens

    def job_for(self, request: Request) -> Job:
        if request.cache.salt == "":
            raise InvalidRequestError("cache_salt", "must not be empty")
        root = namespace_key(self._fingerprint, request.cache.tenant, request.cache.salt)
        if isinstance(request, ScoreRequest):
            self._check_scoring(request)
            return scoring_job(request, root, self._plan, self._max_num_tokens)
        self._check_generation(request)
        return Generation(request, root, self._plan.tokens_per_block)

    def _check_generation(self, request: GenerateRequest) -> None:
        if not request.prompt:
            raise InvalidRequestError("prompt", "must have at least one token")
        self._check_tokens("prompt", [*request.prompt, *request.generated])
        self._check_tokens("logit_bias", list(request.sampling.logit_bias))
        self._check_tokens("stop_token_ids", list(request.stop_tokens))
        self._check_length("prompt", len(request.prompt))
        self._check_length(
            "max_tokens", len(request.prompt) + max(request.max_tokens, len(request.generated))
        )

    def _check_scoring(self, request: ScoreRequest) -> None:
        if not request.items:
            raise InvalidRequestError("items", "must not be empty")
        if not request.labels:
            raise InvalidRequestError("label_token_ids", "must not be empty")
        if not request.query and not all(request.items):
            raise InvalidRequestError("query", "must have at least one token when an item has none")
        self._check_tokens("query", request.query)
        self._check_tokens("label_token_ids", request.labels)
        for item in request.items:
            self._check_tokens("items", item)
        self._check_length("items", len(request.query) + max(map(len, request.items)))

    def _check_tokens(self, field: str, tokens: Sequence[int]) -> None:
        if tokens and not (min(tokens) >= 0 and max(tokens) < self._vocab_size):
            raise InvalidRequestError(field, f"token ids must be from 0 to {self._vocab_size - 1}")

    def _check_length(self, field: str, tokens: int) -> None:
        if tokens > self._plan.max_seq_len:
            raise InvalidRequestError(
                field, f"needs {tokens} tokens; max_seq_len is {self._plan.max_seq_len}"
            )
