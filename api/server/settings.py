"""Settings, from flags, then `KVROUTER_*` variables, then the YAML file."""

import difflib
import ipaddress
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from router.errors import CannotStart, explained, quoted
from router.fleet.spec import WorkerSpec
from router.options import RouterOptions, header_safe
from router.requests.tenants.spec import TenantSpecs

log = logging.getLogger(__name__)
PREFIX = "KVROUTER_"
_OTHER_VARIABLES = ("config", "worker", "url")
_SERVICE_LINK = re.compile(r".*SERVICE_(HOST|PORT).*|.*PORT_\d+_(TCP|UDP).*")
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:.]+\])(?::([0-9]+))?/?")
GUARDING_KEYS = ("api_key", "admin_key", "ingest_key")


def as_keys(given: Any) -> Any:
    """One key, a list, or one a line. A comma does not separate them, as a key may hold one."""
    if isinstance(given, str):
        given = given.strip().splitlines() or [""]
    return [header_safe(key) for key in given] if isinstance(given, list) else given or []


def _as_origin(given: str) -> str:
    """Spell a site as browsers do in `Origin`."""
    if given == "*":
        return given
    if not (found := _ORIGIN.fullmatch(given.lower())):
        raise ValueError(
            f"{quoted(given)} is no origin. Give a scheme and a whole ASCII host name with no "
            "path, such as https://app.example.com or http://localhost:3000, or * for every site"
        )
    scheme, host, port = found.groups()
    is_implied = port is None or (scheme, port) in (("http", "80"), ("https", "443"))
    return f"{scheme}://{host}" if is_implied else f"{scheme}://{host}:{port}"


Keys = Annotated[list[SecretStr], NoDecode, BeforeValidator(as_keys)]


class Settings(RouterOptions, BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_ignore_empty=True, extra="forbid", hide_input_in_errors=True
    )

    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8080, ge=0, le=65535, description="The port; 0 takes a free one.")
    api_key: Keys = Field([], description="Guards questions and the proxy; repeat it for several.")
    admin_key: Keys = Field([], description="Guards workers, prefixes and status.")
    ingest_key: Keys = Field([], description="Guards pushed events.")
    cors_origins: Annotated[list[str], NoDecode] = Field(
        [], description="Sites whose pages may call the proxy, such as https://app.example.com."
    )
    metrics_port: int | None = Field(
        None, ge=0, le=65535, description="Also serve all metrics here, with no key, and no more."
    )
    tenants: Annotated[TenantSpecs, NoDecode] = Field([], description="The tenants, as JSON.")
    tenants_file: Path | None = Field(None, description="A YAML file of tenants, read on change.")
    tenant_header: str | None = Field(
        None, pattern=r"^[A-Za-z0-9_-]+$", description="Where a trusted gateway names the tenant."
    )
    log_format: Literal["text", "json"] = Field("text", description="For people or for programs.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="`debug` adds a line for each proxied request."
    )
    access_log: bool = Field(False, description="Write a line for each request to stdout.")
    drain_seconds: int = Field(120, ge=0, description="How long streams may run after SIGTERM.")
    keep_alive_seconds: int = Field(75, gt=0, description="Keep it above your ingress's own.")
    client_timeout_seconds: float = Field(
        20.0, gt=0, description="How long a request's headers may take, or its body pause."
    )
    tls_cert: Path | None = Field(None, description="Serve HTTPS with this PEM certificate chain.")
    tls_key: Path | None = Field(None, description="The certificate's PEM private key.")
    picker_port: int | None = Field(
        None, ge=0, le=65535, description="Serve a gateway's ext_proc calls on this port."
    )
    picker_health_port: int | None = Field(
        None, ge=0, le=65535, description="Also serve its gRPC health here, in plaintext."
    )
    picker_tls: bool = Field(True, description="Whether the picker's port uses TLS.")
    _empty_api_key: str | None = PrivateAttr(None)

    @field_validator("workers", mode="before")
    @classmethod
    def _read_workers(cls, given: Any) -> Any:
        if isinstance(given, str):
            is_structured = given.lstrip().startswith(("[", "{")) and not re.match(
                r"\[[\w:]+\]:", given
            )
            given = (
                parse_yaml(given, "the worker list")
                if is_structured
                else given.replace(",", " ").split()
            )
        return [given] if isinstance(given, dict) else given or []

    @field_validator("workers")
    @classmethod
    def _no_twins(cls, workers: list[WorkerSpec]) -> list[WorkerSpec]:
        by_name: dict[str, WorkerSpec] = {}
        for worker in workers:
            if by_name.setdefault(worker.name, worker) != worker:
                raise ValueError(f"two different workers are both called {worker.name!r}")
        return list(by_name.values())

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _read_origins(cls, given: Any) -> list[str]:
        """Each value may be one site, several with commas between, or a JSON list as in vLLM."""
        origins = []
        for value in map(str, given if isinstance(given, list) else [given]):
            is_json = value.lstrip().startswith("[")
            listed = parse_yaml(value, "cors_origins") if is_json else re.findall(r"[^,\s]+", value)
            origins += [_as_origin(str(origin)) for origin in listed]
        return origins

    @field_validator("tenants", mode="before")
    @classmethod
    def _read_tenants(cls, given: Any) -> Any:
        return parse_yaml(given, "the tenant list") if isinstance(given, str) else given

    @model_validator(mode="after")
    def _one_list_of_tenants(self) -> Self:
        if self.tenants and self.tenants_file:
            raise ValueError("give `tenants` or `tenants_file`, not both")
        return self

    @field_validator("port", mode="before")
    @classmethod
    def _not_a_service_link(cls, port: Any) -> Any:
        if isinstance(port, str) and port.startswith("tcp://"):
            raise ValueError(
                "KVROUTER_PORT holds a URL, which Kubernetes sets for a Service named kvrouter; "
                "set `enableServiceLinks: false` on the Pod, or pass --port"
            )
        return port

    @field_validator("state_dir", "record", "kubeconfig", "tls_cert", "tls_key", "tenants_file")
    @classmethod
    def _expand_home(cls, path: Path | None) -> Path | None:
        return path and Path(os.path.expanduser(path))

    @property
    def empty_api_key(self) -> str | None:
        """Where the API key was set but empty, if it was."""
        return self._empty_api_key

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def load_settings(flags: Mapping[str, Any], config: Path | None) -> Settings:
    if config is None and os.environ.get(f"{PREFIX}CONFIG"):
        config = Path(os.environ[f"{PREFIX}CONFIG"])
    in_file = _from_file(config) if config else {}
    given = {name: value for name, value in in_file.items() if value is not None}
    given |= _from_environment() | dict(flags)
    try:
        settings = Settings(**given)
    except ValidationError as error:
        raise CannotStart(f"Bad setting. {explained(error.errors())}") from None
    empty = dict(_empty_keys(in_file, given))
    settings._empty_api_key = empty.get("api_key")
    for where in empty.values():
        log.warning("%s is empty, so the router runs without that key", where)
    return settings


def _empty_keys(in_file: Mapping[str, Any], given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each empty key's name and place. Such a key is often a secret that failed to load."""
    for name in (*GUARDING_KEYS, "worker_key"):
        variable = PREFIX + name.upper()
        if given.get(name) not in (None, []):
            continue
        if os.environ.get(variable) == "":
            yield name, variable
        elif name in in_file:
            yield name, f"`{name}` in the settings file"


def _suggestion(name: str, cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(name, Settings.model_fields, 1, cutoff)), None)


def _from_environment() -> dict[str, Any]:
    for variable, value in os.environ.items():
        name = variable.removeprefix(PREFIX).lower()
        is_known = name in Settings.model_fields or name in _OTHER_VARIABLES
        is_link = _SERVICE_LINK.fullmatch(variable) or (name.endswith("port") and "://" in value)
        if variable.startswith(PREFIX) and not is_known and not is_link:
            if meant := _suggestion(name, cutoff=0.8):
                raise CannotStart(
                    f"{variable} is no setting. Did you mean {PREFIX}{meant.upper()}?"
                )
            log.warning("%s is no setting, and is ignored", variable)
    singular = os.environ.get(f"{PREFIX}WORKER")
    return ({"workers": singular} if singular else {}) | EnvSettingsSource(Settings)()


def _from_file(path: Path) -> dict[str, Any]:
    try:
        given = parse_yaml(path.read_bytes(), str(path)) or {}
    except OSError as error:
        raise CannotStart(f"--config {path} cannot be read: {error.strerror}.") from None
    if not isinstance(given, dict):
        raise CannotStart(f"{path} must hold `name: value` lines, with a space after each colon.")
    settings = {}
    for key, value in given.items():
        name = str(key).replace("-", "_")
        name = "workers" if name == "worker" else name
        if name not in Settings.model_fields:
            meant = _suggestion(name.lower())
            advice = f"Did you mean `{meant}`?" if meant else "`kvrouter serve --help` lists them."
            raise CannotStart(f"{path}: `{str(key).partition(':')[0]}` is no setting. {advice}")
        settings[name] = value
    return settings


class _PlainLoader(yaml.SafeLoader):
    """Leaves scalars as text, so that a key such as 0123 or an id such as `no` stays as typed."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"`{key.value}` is set twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _tag in ("int", "float", "bool", "timestamp"):
    _PlainLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def parse_yaml(source: str | bytes, where: str) -> Any:
    try:
        return yaml.load(source, _PlainLoader)
    except yaml.MarkedYAMLError as error:
        # The library's own message quotes the line, which may hold a key.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces." if "\\t" in str(error.problem) else ""
        if "\N{NO-BREAK SPACE}".encode() in os.fsencode(source):
            hint += " It holds no-break spaces: type them again as plain ones."
        problem = error.problem
        if re.search("alias|tag", str(problem)) and "set twice" not in str(problem):
            problem = "put quotes around a value that starts with `*` or `!`"
        raise CannotStart(f"Bad YAML in {where}{line}: {problem}.{hint}") from None
    except yaml.YAMLError:
        raise CannotStart(f"Bad YAML in {where}: save it as UTF-8 text.") from None
