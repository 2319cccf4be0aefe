"""A tenant as an operator writes it down."""

import re
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)

from router.options import header_safe
from router.requests.tenants.salts import namespace_of, salt_of_name
from router.scheduling.tenant import MAX_NAME_LENGTH, OTHER_LABEL, Tenant

_FIELD_NAME = re.compile(r"[A-Za-z_-]+")


class TenantSpec(BaseModel):
    """One entry of the `tenants` list."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, hide_input_in_errors=True, str_strip_whitespace=True
    )

    name: str = Field(min_length=1, max_length=MAX_NAME_LENGTH)
    keys: list[Annotated[SecretStr, BeforeValidator(header_safe)]] = []
    weight: float = Field(1.0, ge=0.001, le=1_000_000)
    priority: int = 0
    max_requests: int | None = Field(None, ge=0)
    isolated: bool = True
    cache_salt: SecretStr | None = None

    @model_validator(mode="before")
    @classmethod
    def _no_value_in_a_name(cls, given: Any) -> Any:
        """The message for an unknown field would quote it, and with it a secret."""
        if isinstance(given, dict) and not all(_FIELD_NAME.fullmatch(str(n)) for n in given):
            raise ValueError("write each field as `name: value`, with a space after the colon")
        return given

    @field_validator("name")
    @classmethod
    def _fits_a_label(cls, name: str) -> str:
        if name == OTHER_LABEL:
            raise ValueError(f"`{name}` stands for the unlisted tenants; choose another name")
        if not name.isprintable():
            raise ValueError("it holds an invisible character; type it again")
        return name

    @field_validator("keys", mode="before")
    @classmethod
    def _one_or_many(cls, keys: Any) -> Any:
        if isinstance(keys, str) and "," in keys:
            raise ValueError("write them as a list, such as [old-key, new-key]")
        return [keys] if isinstance(keys, str) else keys or []

    @field_validator("cache_salt", mode="before")
    @classmethod
    def _not_blank(cls, salt: Any) -> Any:
        """A template that lost its value must not end the tenant's isolation unnoticed."""
        if salt is None or (isinstance(salt, str) and not salt.strip()):
            raise ValueError("it is empty; give a secret, or leave the field out")
        return salt

    @model_validator(mode="after")
    def _shares_or_has_a_salt(self) -> Self:
        if self.cache_salt and not self.isolated:
            raise ValueError("a `cache_salt` isolates it; leave out that or `isolated: false`")
        return self

    def as_tenant(self) -> Tenant:
        salt = salt_of_name(self.name) if self.isolated else None
        if self.cache_salt:
            salt = namespace_of(self.cache_salt.get_secret_value())
        return Tenant(self.name, self.weight, self.priority, self.max_requests, salt)


def _without_twins(specs: list[TenantSpec]) -> list[TenantSpec]:
    names = set()
    owners: dict[SecretStr, str] = {}
    for spec in specs:
        if spec.name in names:
            raise ValueError(f"two tenants are both called {spec.name!r}")
        names.add(spec.name)
        for key in spec.keys:
            if owners.setdefault(key, spec.name) != spec.name:
                raise ValueError(f"{owners[key]!r} and {spec.name!r} have a key in common")
    return specs


TenantSpecs = Annotated[list[TenantSpec], AfterValidator(_without_twins)]
