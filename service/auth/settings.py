from pydantic import BaseModel


class AuthSettings(BaseModel):
    pass
