"""Finds out whether a Redfish account lacks the right to switch the power, by reading its role."""

from urllib.parse import quote

from cba_controller.power.drivers.redfish_resources import Link, Reader, RedfishReply

_SERVICE = "/redfish/v1/AccountService"
_READ_ONLY_ROLES = ("ReadOnly", "NoAccess")
_RESET_PRIVILEGES = frozenset({"ConfigureComponents", "OperateSystems", "AdministrateSystems"})
_ILO_PRIVILEGE = "VirtualPowerAndResetPriv"


async def missing_right(read: Reader, username: str) -> str:
    """Says which right the account clearly lacks. Empty if it has it, or if the BMC does not show that."""
    accounts = await read((await read(_SERVICE)).need(Link, "Accounts").path)
    for link in accounts.need(list[Link], "Members"):
        account = await read(link.path)
        if account.find(str, "UserName") == username:
            return await _missing_right_of(account, read)
    return ""


async def _missing_right_of(account: RedfishReply, read: Reader) -> str:
    # An iLO grants each right by itself, and the role only approximates them.
    ilo = account.find(dict, "Oem", "Hpe", "Privileges") or account.find(dict, "Oem", "Hp", "Privileges")
    if ilo and _ILO_PRIVILEGE in ilo:
        return "" if ilo[_ILO_PRIVILEGE] else f"it lacks {_ILO_PRIVILEGE}"
    if not (role_id := account.find(str, "RoleId")):
        return ""
    if role_id in _READ_ONLY_ROLES:
        return f"its role is {role_id}"
    link = account.find(Link, "Links", "Role")
    role = await read(link.path if link else f"{_SERVICE}/Roles/{quote(role_id, safe='')}")
    assigned = role.need(list[str], "AssignedPrivileges")
    # A vendor's own privilege may be the one that allows a reset.
    if role.find(list[str], "OemPrivileges") or _RESET_PRIVILEGES.intersection(assigned):
        return ""
    return f"its role {role_id} lacks ConfigureComponents"
