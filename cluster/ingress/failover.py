"""What the ingress remembers of a stream, so that another replica can go on with it."""

from dataclasses import replace

from actors.requests import GenerateRequest, Request, UnavailableError, Update


class Progress:
    def __init__(self, request: Request, max_failovers: int) -> None:
        self.losses = 0
        self._request = request
        self._max_failovers = max_failovers
        self._tokens: list[int] = []
        self.reported = False

    @property
    def begun(self) -> bool:
        """A replica has had the request, so the client is better served by waiting than by a refusal."""
        return self.reported or self.losses > 0

    def remainder(self) -> Request:
        request = self._request
        if not self.reported or not isinstance(request, GenerateRequest):
            return request
        return replace(request, generated=(*request.generated, *self._tokens), prompt_logprobs=None)

    def record(self, update: Update) -> Update:
        """The update as the client should see it. The first replica's account of the prompt stands."""
        if self.reported:
            update.report = None
        self.reported = True
        self._tokens += update.tokens
        return update

    def lose_replica(self, others: int) -> None:
        """Raises if the request has had its chances. It may be what kills them: the last one is spared."""
        self.losses += 1
        if self.losses > self._max_failovers or (self.losses > 1 and others <= 1):
            raise UnavailableError(f"{self.losses} replica(s) failed while running this request")
