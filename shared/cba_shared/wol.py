"""MAC addresses and Wake-on-LAN magic packets."""

import re
import socket
from ipaddress import IPv6Address, ip_address

from cba_shared.text import quoted

WOL_PORT = 9

_MAC_FORMS = re.compile(
    r"[0-9a-f]{2}([:-]?)(?:[0-9a-f]{2}\1){4}[0-9a-f]{2}|[0-9a-f]{4}\.[0-9a-f]{4}\.[0-9a-f]{4}"
)


def normalize_mac(text: str) -> str:
    """A card's MAC as `aa:bb:cc:dd:ee:ff`, from the colon, dash, dotted or bare form in any case."""
    written = text.strip().lower()
    if not _MAC_FORMS.fullmatch(written):
        raise ValueError(f"{quoted(text)} is not a MAC address: expected six bytes, as in aa:bb:cc:dd:ee:ff")
    octets = bytes.fromhex(re.sub(r"[:.-]", "", written))
    if not any(octets):
        raise ValueError(f"{quoted(text)} is all zeros, which is no card's MAC address")
    if octets[0] & 1:
        raise ValueError(f"{quoted(text)} is a multicast or broadcast MAC address, which belongs to no card")
    return octets.hex(":")


def normalize_address(text: str) -> str:
    """An IP address that a magic packet can be sent to. Host names are refused, never looked up."""
    try:
        address = ip_address(text.strip())
    except ValueError:
        raise ValueError(f"{quoted(text)} is not an IP address") from None
    if address.is_unspecified:
        raise ValueError(f"{quoted(text)} is the unspecified IP address, which reaches no other machine")
    return str(address)


def magic_packet(mac: str) -> bytes:
    return b"\xff" * 6 + bytes.fromhex(normalize_mac(mac).replace(":", "")) * 16


def send_magic_packet(mac: str, address: str, port: int = WOL_PORT) -> None:
    """Sends one packet without blocking. Raises ValueError for bad input and OSError if it cannot leave."""
    packet, target = magic_packet(mac), ip_address(normalize_address(address))
    family = socket.AF_INET6 if isinstance(target, IPv6Address) else socket.AF_INET
    # getaddrinfo turns the zone of `ff02::1%eth0` into the interface's number.
    destination = socket.getaddrinfo(str(target), port, family, flags=socket.AI_NUMERICHOST)[0][4]
    with socket.socket(family, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        sender.sendto(packet, destination)
