#!/bin/sh
# The NOTIFYCMD of NUT's upsmon: fewer machines on battery, and none once it runs low.
# upsmon's user needs `cba` on its PATH, and a kubeconfig whose RBAC allows orders.
set -eu

case "$NOTIFYTYPE" in
  ONBATT) exec cba limit --nodes "${NODES_ON_BATTERY:-2}" ;;
  LOWBATT) exec cba limit --nodes 0 --force --yes ;;
  ONLINE) exec cba limit --clear ;;
esac
