#!/bin/sh
# The NOTIFYCMD of NUT's upsmon: fewer machines on battery, and none once it runs low.
# upsmon's user needs `cba` on its PATH, and a kubeconfig whose RBAC allows orders.
#
# A notification only prompts a look at the UPS, since upsmon sends no ONLINE at its start and sends
# LOWBATT on mains too. The limit lapses unless it is renewed, so it cannot outlive this machine for long.
set -u
nodes_on_battery=${NODES_ON_BATTERY:-2}
lapses_after=${LAPSES_AFTER_SECONDS:-300}
renew_every=$((lapses_after / 10 + 1))

# Prints mains, calibrating, battery, low or unknown.
power() {
    case " $(upsc "${UPSNAME:-}" ups.status 2>/dev/null) " in
        *' CAL '*) echo calibrating ;;
        *' OB '*'LB '* | *' LB '*'OB '*) echo low ;;
        *' OB '*) echo battery ;;
        *' OL '*) echo mains ;;
        *) echo unknown ;;
    esac
}

# Makes the limit match the UPS, and sets $now to what the UPS said. $1 stands in if it says nothing, and
# $2 is "lift" if there may be a limit of ours to lift. Notifications overlap, so they take turns.
follow() {
    flock 9
    now=$(power)
    if [ "$now" = unknown ]; then now=$1; fi
    case $now:$2 in
        low:*) cba limit --nodes 0 --force --yes --for "${lapses_after}s" ;;
        battery:*) cba limit --nodes "$nodes_on_battery" --for "${lapses_after}s" ;;
        mains:lift) cba limit --clear ;;
    esac
} 9<"$0"

# Renews the limit until the mains return, or the UPS has been silent for so long that the limit has lapsed.
renew() {
    silent_for=0
    while [ "$now" != mains ] && [ "$silent_for" -lt "$lapses_after" ]; do
        sleep "$renew_every"
        follow unknown lift
        if [ "$now" = unknown ]; then silent_for=$((silent_for + renew_every)); else silent_for=0; fi
    done
}

case ${NOTIFYTYPE:-} in
    ONBATT) follow battery lift ;;
    ONLINE) follow mains lift ;;
    *) follow unknown keep ;;
esac
status=$?
case $now in
    calibrating | battery | low) renew </dev/null >/dev/null 2>&1 & ;;
esac
exit "$status"
