"""The settings of the HTTP API."""

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from kvcache.config import Settings, Size


class Limits(Settings):
    """What one request may ask for."""

    max_body_bytes: Size = 32 * 2**20
    max_json_depth: int = Field(default=64, ge=8, le=256)
    max_json_values: PositiveInt = 2**21
    max_json_nodes: PositiveInt = 2**18
    max_salt_bytes: PositiveInt = 1024
    max_retention_ranges: PositiveInt = 1024
    max_items: PositiveInt = 4096
    max_labels: PositiveInt = 1024
    max_messages: PositiveInt = 8192
    max_tools: PositiveInt = 512
    max_n: PositiveInt = 64
    max_choices: PositiveInt = 2048
    max_stop_strings: PositiveInt = 64
    max_stop_chars: PositiveInt = 1024
    max_logprobs: int = Field(default=20, ge=0)
    max_logit_bias: PositiveInt = 1024
    max_reply_tokens: PositiveInt = 2**22
    max_stall_s: PositiveFloat = 60.0


class RerankSettings(Settings):
    """How a document is judged. Without a template, the model's chat template frames a yes/no question."""

    template: str | None = None
    yes_label: str | int = "Yes"
    no_label: str | int = "No"

    @field_validator("template")
    @classmethod
    def _has_both_places(cls, template: str | None) -> str | None:
        if template is not None and (template.count("{document}") != 1 or "{query}" not in template):
            raise ValueError("the template needs {query}, and {document} exactly once")
        return template

    @field_validator("yes_label", "no_label", mode="before")
    @classmethod
    def _not_boolean(cls, label: object) -> object:
        if isinstance(label, bool):
            raise ValueError('YAML reads a bare yes or no as a boolean; quote it: "yes"')
        return label


class ApiSettings(Settings):
    served_model_name: str | None = Field(default=None, min_length=1)
    limits: Limits = Field(default_factory=Limits)
    rerank: RerankSettings = Field(default_factory=RerankSettings)
