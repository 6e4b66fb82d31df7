"""A program that sends one message. Apprise's own words may quote the URL, so only its exit status counts."""

import json
import os
import sys

import apprise


def main() -> int:
    notice = json.loads(os.environ["NOTICE"])
    sent = apprise.Apprise([os.environ["RECEIVER"]]).notify(
        title=notice["title"],
        body=notice["body"],
        notify_type=apprise.NotifyType.FAILURE if notice["is_trouble"] else apprise.NotifyType.SUCCESS,
        body_format=apprise.NotifyFormat.TEXT,  # So that a service that takes HTML gets it escaped.
    )
    return 0 if sent else 1


if __name__ == "__main__":
    sys.exit(main())
