"""Reads kubectl's configuration files. The library is slow to load, so a Pod never imports this."""

import asyncio
import logging
import os
import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config import ConfigException, kube_config

from router.membership.discovery.access import ClusterAccess, NoAccess, tls_context

_PLUGIN_SECONDS = 30.0
# The library ignores `as`, and refreshing an `auth-provider` could spend the user's refresh token.
_UNSUPPORTED = {"auth-provider", "username", "as"}
# It logs what a failed plugin printed, which may be a secret.
logging.getLogger("kubernetes_asyncio").setLevel(logging.CRITICAL)


class Kubeconfig:
    """Owns the choice of context, and turns that context into a server and a credential."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = os.pathsep.join(map(str, paths))
        self._context: str | None = None

    def access(self) -> ClusterAccess:
        """Reads every file again, and may run the user's credential plugin."""
        try:
            # The library parses files on its loop, so it gets a loop of its own.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(asyncio.run, self._load()).result()
        except ConfigException as error:
            # After the status of a failed plugin comes its output.
            is_plugins = str(error).startswith("exec:")
            raise NoAccess(str(error).partition(". ")[0] if is_plugins else str(error)) from None
        except TimeoutError:
            raise NoAccess("the credential plugin did not answer in time") from None
        except OSError as error:
            raise NoAccess(f"{error.filename} cannot be used ({error.strerror})") from None
        except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError, AssertionError):
            # These errors' own messages may quote a token.
            raise NoAccess(f"{self._paths} is no valid kubeconfig in UTF-8") from None
        finally:
            kube_config._cleanup_temp_files()  # It copies private keys to files.

    async def _load(self) -> ClusterAccess:
        files = kube_config.KubeConfigMerger(self._paths)
        if files.config is None:
            raise NoAccess(f"{self._paths} does not exist")
        # As with kubectl, the first file's context wins, where the library would take the last's.
        # It is then fixed, so that `kubectl config use-context` cannot move the router.
        chosen = (file.get("current-context") for file in files.config_files.values())
        self._context = self._context or next(filter(None, chosen), None)
        if not self._context:
            raise NoAccess(
                f"{self._paths} has no current-context; run `kubectl config use-context`"
            )
        loader = kube_config.KubeConfigLoader(files.config, self._context, config_base_path=None)
        context = (loader.current_context or {})["context"]
        if context.get("user"):
            _prepare_user(files.config["users"].get_with_name(context["user"]))
        found = Configuration()
        await asyncio.wait_for(loader.load_and_set(found), _PLUGIN_SECONDS)
        if not (server := getattr(loader, "host", "")).startswith(("https://", "http://")):
            raise NoAccess(f"the server of the cluster {context['cluster']!r} is no https:// URL")
        return ClusterAccess(
            server=server,
            namespace=context.get("namespace") or "default",
            tls=_tls_of(found),
            token=found.api_key.get("BearerToken", "").removeprefix("Bearer ").strip() or None,
            server_name=found.tls_server_name,
            proxy=getattr(loader, "proxy", None),
        )


def _tls_of(found: Configuration) -> ssl.SSLContext:
    context = tls_context(found.ssl_ca_cert, verify=found.verify_ssl)
    if found.cert_file:
        try:
            # The empty password keeps OpenSSL from prompting for one.
            context.load_cert_chain(found.cert_file, found.key_file, password="")
        except ssl.SSLError:
            raise NoAccess("the client certificate and key are no unencrypted PEM pair") from None
    return context


def _prepare_user(entry: kube_config.ConfigNode | None) -> None:
    assert entry is not None  # The library raises for a name that no file defines.
    user = entry.value.get("user") or {}
    if unsupported := _UNSUPPORTED & user.keys():
        raise NoAccess(
            f"the kubeconfig's user has `{min(unsupported)}`, which is not supported; "
            "use a token, a client certificate or an `exec` plugin"
        )
    # As with kubectl, a plugin's relative path starts at the file that names it.
    if os.sep in (command := (user.get("exec") or {}).get("command", "")):
        user["exec"]["command"] = Path(entry.path or "").absolute().parent / command
