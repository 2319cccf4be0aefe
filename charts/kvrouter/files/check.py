"""Run by `helm test`: the router is ready, takes the admin key, and has a worker to route to."""

import json
import os
import ssl
import sys
import time
import urllib.request

tls = None
if certificate := os.environ.get("ROUTER_CERTIFICATE"):
    # The certificate itself is trusted, as it need not name the Service.
    tls = ssl.create_default_context(cadata=certificate)
    tls.check_hostname = False
    tls.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN


def get(path: str) -> bytes:
    url = os.environ["ROUTER_URL"] + path
    headers = {"Authorization": "Bearer " + os.environ["ADMIN_KEY"].strip()}
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, None, headers), timeout=10, context=tls
        ) as reply:
            return bytes(reply.read())
    except OSError as error:
        sys.exit(f"{url} failed: {error}")


get("/readyz")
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
