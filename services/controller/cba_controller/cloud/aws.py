"""Finding and terminating a node's EC2 instance."""

import asyncio
import math
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cba_controller.agents.http import one_line
from cba_controller.model import Denied, Instance, Node, PowerError, Refused

CALL_TIMEOUT_S = 45
"""Limit on one call, with the time that its credentials take."""
_THREADS = 4
_REGION = r"[a-z]{2,4}(?:-[a-z]+)+-\d+"
"""Matches a region, and the start of any zone's name, Local and Wavelength Zones included."""
_PROVIDER_ID = re.compile(r"(?:aws://+(?:(?P<zone>[a-z0-9-]+)/)?)?(?P<id>i-[0-9a-f]+)")
_PRIVATE_NAME = re.compile(rf"[^.]+\.(?:ec2|(?P<region>{_REGION})\.compute)\.internal")
_GONE = ("shutting-down", "terminated")
_GROUP_TAG = "aws:autoscaling:groupName"
_BAD_CREDENTIALS = re.compile(r"AuthFailure|InvalidClientTokenId|SignatureDoesNotMatch|UnrecognizedClient")
_ACCESS_DENIED = re.compile(r"UnauthorizedOperation|AccessDenied")
_TRANSIENT = re.compile(
    r"Throttl|LimitExceeded|ScalingActivityInProgress|ResourceContention|Expired|NotFound|IDPCommunication"
)


def locate(node: Node) -> tuple[str, str, str | None]:
    """Returns the name and value of the EC2 filter that finds a node's instance, and its region if known."""
    named = _PRIVATE_NAME.fullmatch(node.name)
    region = (named["region"] or "us-east-1") if named else None
    if provider := _PROVIDER_ID.fullmatch(node.provider_id):
        of_zone = re.match(_REGION, provider["zone"] or "")
        return "instance-id", provider["id"], of_zone[0] if of_zone else region
    if node.provider_id.startswith("aws:"):
        raise Refused(f"its provider ID {one_line(node.provider_id)} names no EC2 instance")
    return "private-dns-name", node.name, region


class Aws:
    """Implements `operations.ports.Cloud`. boto3 is large and blocks, so it loads late, in a thread."""

    def __init__(self) -> None:
        # Threads of its own, so that calls that hang starve neither the planner nor name look-ups.
        self._threads = ThreadPoolExecutor(_THREADS, "aws")
        self._clients: dict[tuple[str, str], tuple[Any, Any]] = {}
        """By service and region, a client and its credentials."""
        self._client_lock = threading.Lock()

    async def find(self, node: Node) -> Instance:
        """Returns a node's instance. Raises Refused unless exactly one live instance matches."""
        key, value, region = locate(node)
        region = region or os.getenv("AWS_REGION") or await self._in_thread("its region", _default_region)
        live = await self._live_instances(region, key, value)
        if len(live) != 1:
            listed = f" ({', '.join(each['InstanceId'] for each in live)})" if live else ""
            raise Refused(f"{len(live)} live instances in {region} have the {key} {value}{listed}, not one")
        tags = {tag["Key"]: tag["Value"] for tag in live[0].get("Tags", ())}
        return Instance(live[0]["InstanceId"], region, tags.get(_GROUP_TAG, ""))

    async def check_terminable(self, instance: Instance) -> None:
        """Raises Refused if the instance is protected. Auto Scaling's terminate call would not check."""
        query = {"InstanceId": instance.id, "Attribute": "disableApiTermination"}
        answer = await self._call("ec2:DescribeInstanceAttribute", instance.region, query)
        if answer["DisableApiTermination"]["Value"]:
            raise Refused(f"{instance.id} has termination protection: lift it to go on")
        if (await self._group_membership(instance)).get("ProtectedFromScaleIn"):
            raise Refused(f"{instance.id} has scale-in protection in {instance.group}: lift it to go on")

    async def is_gone(self, instance: Instance) -> bool:
        """Whether the instance is terminated, or on its way there."""
        if not await self._live_instances(instance.region, "instance-id", instance.id):
            return True
        # A lifecycle hook keeps an instance running for a while after its group has let it go.
        return str((await self._group_membership(instance)).get("LifecycleState")).startswith("Terminat")

    async def terminate(self, instance: Instance, not_after: float = math.inf) -> None:
        """Terminates an instance, through its Auto Scaling group if it has one. Safe to repeat.

        The request is not sent once the time `not_after` has passed.
        """
        send_by = time.monotonic() + (not_after - time.time())
        if await self.is_gone(instance):
            return
        try:
            await self.check_terminable(instance)
            region = instance.region
            if await self._group_membership(instance):
                request = {"InstanceId": instance.id, "ShouldDecrementDesiredCapacity": False}
                await self._call("autoscaling:TerminateInstanceInAutoScalingGroup", region, request, send_by)
            else:
                await self._call("ec2:TerminateInstances", region, {"InstanceIds": [instance.id]}, send_by)
        except Denied:
            raise
        except PowerError:
            # Auto Scaling has no error of its own for an instance that went in the meantime.
            if not await self.is_gone(instance):
                raise

    async def _live_instances(self, region: str, key: str, value: str) -> list[dict[str, Any]]:
        """Lists the live instances that match a filter. Asking by ID would fail for one that is gone."""
        query = {"Filters": [{"Name": key, "Values": [value]}]}
        answer = await self._call("ec2:DescribeInstances", region, query)
        found = (each for reservation in answer["Reservations"] for each in reservation["Instances"])
        return [each for each in found if each["State"]["Name"] not in _GONE]

    async def _group_membership(self, instance: Instance) -> dict[str, Any]:
        """Returns Auto Scaling's record of the instance, which is empty if it is in no group."""
        if not instance.group:
            return {}
        query = {"InstanceIds": [instance.id]}
        answer = await self._call("autoscaling:DescribeAutoScalingInstances", instance.region, query)
        return next(iter(answer["AutoScalingInstances"]), {})

    async def _call(
        self, action: str, region: str, parameters: Mapping[str, object], send_by: float = math.inf
    ) -> Any:
        """Calls an action, named as in an IAM policy, and returns all pages of its answer as one.

        Nothing is sent after the monotonic time `send_by`, nor once the caller has stopped waiting.
        """
        send_by = min(send_by, time.monotonic() + CALL_TIMEOUT_S)
        return await self._in_thread(action, self._call_blocking, action, region, parameters, send_by)

    async def _in_thread(self, what: str, blocking: Callable[..., Any], *arguments: object) -> Any:
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                return await asyncio.get_running_loop().run_in_executor(self._threads, blocking, *arguments)
        except TimeoutError:
            raise PowerError(
                f"AWS, or the source of its credentials, gave no answer for {what} in {CALL_TIMEOUT_S:g} s"
            ) from None

    def _call_blocking(
        self, action: str, region: str, parameters: Mapping[str, object], send_by: float
    ) -> Any:
        from botocore import exceptions, parsers, xform_name

        service, operation = action.split(":")
        client, method = self._signed_in_client(service, region, action), xform_name(operation)
        if time.monotonic() >= send_by:
            raise PowerError(f"AWS answered too slowly before {action}, so the request was not sent")
        try:
            if client.can_paginate(method):
                return client.get_paginator(method).paginate(**parameters).build_full_result()
            return getattr(client, method)(**parameters)
        except exceptions.ClientError as error:
            if error.operation_name != operation:
                raise _sign_in_error(error) from None
            raise _classify_error(action, *_error_details(error)) from None
        except (exceptions.BotoCoreError, parsers.ResponseParserError) as error:
            raise PowerError(f"AWS did not answer {action} ({type(error).__name__})") from None

    def _signed_in_client(self, service: str, region: str, action: str) -> Any:
        """Returns a client whose credentials are current, so that their failure is not blamed on `action`."""
        from botocore import exceptions
        from botocore.exceptions import NoCredentialsError, PartialCredentialsError, ProfileNotFound
        from botocore.parsers import ResponseParserError

        try:
            client, credentials = self._client(service, region)
            credentials.get_frozen_credentials()
        except exceptions.ClientError as error:
            raise _sign_in_error(error) from None
        except (NoCredentialsError, PartialCredentialsError, ProfileNotFound):
            cause = f"there are no AWS credentials for {action}: give the controller a role or a key"
            raise Denied(cause) from None
        except (exceptions.BotoCoreError, ResponseParserError, OSError, RuntimeError, ValueError) as error:
            raise PowerError(f"the AWS credentials cannot be obtained: {one_line(str(error))}") from None
        return client

    def _client(self, service: str, region: str) -> tuple[Any, Any]:
        import boto3
        import botocore.session
        from botocore.config import Config
        from botocore.exceptions import NoCredentialsError

        with self._client_lock:
            if (service, region) not in self._clients:
                # One try: the operation repeats a call itself, after checking that it still leads.
                config = Config(connect_timeout=5, read_timeout=15, retries={"total_max_attempts": 1})
                core = botocore.session.get_session()
                core.set_default_client_config(config)  # As the default, it also binds the calls to STS.
                session: Any = boto3.Session(botocore_session=core, region_name=region)
                # A client made with no credentials would never look for them again.
                if (credentials := session.get_credentials()) is None:
                    raise NoCredentialsError
                self._clients[service, region] = session.client(service), credentials
            return self._clients[service, region]


def _default_region() -> str:
    import boto3
    from botocore.exceptions import BotoCoreError

    try:
        region = boto3.Session().region_name
    except BotoCoreError as error:
        raise Refused(f"the AWS settings cannot be read: {error}") from None
    if not region:
        raise Refused("neither its provider ID nor its name gives a region: set AWS_REGION")
    return region


def _error_details(error: Any) -> tuple[int, str, str]:
    """Returns the HTTP status, the code and the message of botocore's ClientError."""
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
    body = error.response.get("Error", {})
    return status, body.get("Code") or "", body.get("Message") or ""


def _may_pass(status: int, code: str) -> bool:
    return status >= 500 or status == 429 or bool(_TRANSIENT.search(code))


def _sign_in_error(error: Any) -> PowerError:
    """Turns the failure of a call that fetches credentials, as from STS, into an error that names it."""
    status, code, message = _error_details(error)
    operation = error.operation_name
    action = f"sts:{operation}" if operation.startswith("AssumeRole") else operation
    text = f"AWS answered {action} with {code or status} ({one_line(message)}), so there are no credentials"
    if _may_pass(status, code):
        return PowerError(text)
    return Denied(f"{text}: check the role's ARN and its trust policy")


def _classify_error(action: str, status: int, code: str, message: str) -> PowerError:
    """Turns an AWS error into Denied, Refused, or a plain PowerError if a retry may succeed."""
    if _ACCESS_DENIED.search(code):
        return Denied(f"AWS denies {action} ({code}): allow it in the controller's IAM policy")
    if _BAD_CREDENTIALS.search(code):
        fix = "correct the controller's role or key"
        return Denied(f"AWS refuses the credentials for {action} ({code}): {fix}")
    text = f"AWS answered {action} with {code or status}: {one_line(message)}"
    return PowerError(text) if _may_pass(status, code) else Refused(text)
