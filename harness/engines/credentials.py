"""Registry logins for a build, without the credential helpers that no longer work."""

import warnings
from typing import Any

import docker
from docker.auth import AuthConfig, load_config


class _WorkingLogins(AuthConfig):  # type: ignore[misc]
    """The SDK asks every helper before a build, and gives up if any one of them fails."""

    def __init__(self) -> None:
        super().__init__(load_config())
        self.broken: list[str] = []

    def get_all_credentials(self) -> dict[str, Any]:
        """Ask each helper on its own, and note the ones that fail."""
        helpers = [(self.creds_store, {"credsStore": self.creds_store})] if self.creds_store else []
        for registry, name in self.cred_helpers.items():
            helpers.append((name, {"credHelpers": {registry: name}}))
        logins = dict(self.auths)
        for name, config in helpers:
            try:
                with warnings.catch_warnings(action="ignore"):
                    logins |= AuthConfig(config).get_all_credentials()
            except Exception:  # a helper is any program, and may print anything
                self.broken.append(f"docker-credential-{name}")
        return logins


def skip_broken_helpers(client: docker.DockerClient) -> list[str]:
    """Make builds ignore credential helpers that fail. Their names go into the returned list."""
    logins = _WorkingLogins()
    client.api._auth_configs = logins  # a build takes no logins as an argument
    return logins.broken
