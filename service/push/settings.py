from pydantic import BaseModel, Field


class PushSettings(BaseModel):
    push: bool = Field(False, description="Call webhooks.")
