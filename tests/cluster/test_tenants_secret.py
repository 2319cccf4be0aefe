"""How the chart gives the router its tenants."""

import base64
import json

import pytest

from api.server.settings import Settings
from api.server.tenants_file import TenantsSource
from router.requests.tenants.spec import TenantSpec
from tests.support.cluster import CHART, Refused, only, render

pytestmark = pytest.mark.slow


def pod_of(objects):
    return only(objects, "Deployment", "demo-kvrouter")["spec"]["template"]


def with_key(key):
    tenant = {"name": "no", "keys": [key], "max_requests": 2_000_000, "cache_salt": "s3cret"}
    return {"tenants": {"list": [tenant]}, "keys": {"worker": "k"}}


def test_the_router_reads_the_charts_file_and_a_new_key_restarts_nothing(tmp_path):
    objects = render(with_key("0123"))
    assert pod_of(objects) == pod_of(render(with_key("new")))
    assert "s3cret" not in json.dumps([o for o in objects if o["kind"] != "Secret"])
    path = tmp_path / "tenants.yaml"
    path.write_bytes(base64.b64decode(only(objects, "Secret")["data"]["tenants.yaml"]))
    tenant = TenantsSource(Settings(tenants_file=path)).directory.listed["no"]
    assert (tenant.max_requests, tenant.cache_salt) == (2_000_000, "s3cret")


@pytest.mark.parametrize(
    ("values", "secret"),
    [(with_key("k"), "demo-kvrouter"), ({"tenants": {"existingSecret": "teams"}}, "teams")],
)
def test_the_file_is_mounted_whole_from_a_secret(values, secret):
    pod = pod_of(render(values))["spec"]
    (router,) = pod["containers"]
    (volume,) = [volume for volume in pod["volumes"] if volume["name"] == "tenants"]
    (mount,) = [mount for mount in router["volumeMounts"] if mount["name"] == "tenants"]
    assert volume["secret"]["secretName"] == secret
    assert "subPath" not in mount
    assert f"--tenants-file={mount['mountPath']}/tenants.yaml" in router["args"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"config": {"tenants": []}}, "Set tenants.list"),
        ({"tenants": {"list": [{"name": "a"}], "existingSecret": "s"}}, "only one of tenants"),
        ({"tenants": {"list": [{"name": "a", "salt": "s"}]}}, "salt"),
        ({"tenants": {"list": [{"name": "a"}]}, "keys": {"worker": "k"}}, "keys.worker needs"),
    ],
)
def test_values_that_would_not_work_are_refused(values, message):
    with pytest.raises(Refused, match=message):
        render(values)


def test_the_schema_knows_a_tenants_fields():
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    tenant = schema["tenants"]["properties"]["list"]["items"]
    assert tenant["properties"].keys() == TenantSpec.model_fields.keys()
