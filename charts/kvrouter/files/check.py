"""Run by `helm test`: the router is ready, asks for its keys, and has a worker to route to."""

import json
import os
import ssl
import sys
import time
import urllib.error
import urllib.request

tls = None
if certificate := os.environ.get("ROUTER_CERTIFICATE"):
    # The certificate itself is trusted, as it need not name the Service.
    tls = ssl.create_default_context(cadata=certificate)
    tls.check_hostname = False
    tls.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN


def call(path: str, headers: dict[str, str]) -> tuple[int, bytes]:
    request = urllib.request.Request(os.environ["ROUTER_URL"] + path, None, headers)
    try:
        with urllib.request.urlopen(request, timeout=10, context=tls) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read()
    except OSError as error:
        sys.exit(f"{request.full_url} failed: {error}")


def get(path: str) -> bytes:
    status, body = call(path, {"Authorization": "Bearer " + os.environ["ADMIN_KEY"].strip()})
    if status != 200:
        sys.exit(f"{path} answered {status}: {body.decode(errors='replace')}")
    return body


get("/readyz")
if os.environ.get("EXPECT_CLIENT_KEY") and call("/v1/models", {})[0] != 401:
    sys.exit("The router is open to others, and asks clients for no key. Check your Secrets' keys.")
for _ in range(30):  # an engine that has only just turned Ready is still being probed
    workers = json.loads(get("/v1/workers"))["workers"]
    if not any(worker["state"] in ("starting", "warming") for worker in workers):
        break
    time.sleep(1)
for worker in workers:
    print(f"{worker['id']}: {worker['state']}")
    for problem in worker["problems"]:
        print(f"  {problem['code']}: {problem['message']}")
ready = sum(worker["state"] == "ready" for worker in workers)
print(f"The router is ready, with {ready} of {len(workers)} workers taking traffic.")
if os.environ.get("EXPECT_WORKERS") and not ready:
    sys.exit("No worker takes traffic. The dashboard and the router's log say why.")
