"""monoT5's method: ask a T5 whether a document is relevant, and compare its two possible answers."""

from pydantic import BaseModel, Field, field_validator


class MonoT5(BaseModel):
    rerank_template: str = Field(
        "Query: {query} Document: {document} Relevant:", description="The question that a T5 is asked in /rerank."
    )
    rerank_labels: str = Field(
        "true,false",
        description="Its two answers: for relevant, and for not relevant. Each is a word, a piece or an id.",
    )

    @field_validator("rerank_template")
    @classmethod
    def _has_both_placeholders(cls, template: str) -> str:
        if template.count("{query}") != 1 or template.count("{document}") != 1:
            raise ValueError("It must hold {query} and {document}, once each")
        return template

    @field_validator("rerank_labels")
    @classmethod
    def _has_two_labels(cls, labels: str) -> str:
        words = [word.strip() for word in labels.split(",")]
        if len(words) != 2 or not all(words):
            raise ValueError("It must be two words with a comma between them")
        return ",".join(words)

    def around_document(self, query: str) -> tuple[str, str]:
        """The prompt before and after the document. The query goes in last, so that its braces stay text."""
        before, _, after = self.rerank_template.partition("{document}")
        return before.replace("{query}", query), after.replace("{query}", query)
