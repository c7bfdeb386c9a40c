"""The refusal of a model."""


class ModelError(ValueError):
    """This model cannot be served. The message is one line."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))
