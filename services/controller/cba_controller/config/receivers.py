"""Checks the URLs of notification receivers. They are secrets, so no message quotes one."""

import logging
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, SecretStr


def service_of(url: str) -> str:
    """Returns the name of the service that an Apprise URL addresses. Raises ValueError."""
    import apprise  # It is large, and most clusters set no URL.

    logging.getLogger("apprise").disabled = True
    if service := apprise.Apprise.instantiate(url.strip()):
        return str(service.service_name)
    raise ValueError("is not a URL that Apprise can use, such as ntfys:// followed by HOST/TOPIC")


def _usable(url: SecretStr) -> SecretStr:
    service_of(url.get_secret_value())
    return url


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


AppriseUrls = Annotated[tuple[Annotated[SecretStr, AfterValidator(_usable)], ...], BeforeValidator(_listed)]
