# A rack that sleeps by Wake-on-LAN, with the settings that the chart installs.
# docs/configuration.md explains every key.
# Check a change with `cba config check FILE`, and try it with `cba plan --config FILE`.

dryRun: true # Set to false once `cba check` passes and `cba status` looks right.

shutdownMode: http
powerOnMode: wol

# What people most often add. Remove the "#" before those that you want.

# sleepMode: suspend
# minNodes: 2
# unneededFor: 20m
# idleWatts: 90

# ignoreLabels:
#   example.com/database: ""

# rotation:
#   enabled: true
#   maxPoweredOffDuration: 7d

# groups:
#   - name: gpu
#     nodeSelector:
#       nvidia.com/gpu.present: "true"
#     schedules:
#       - name: office hours
#         timeZone: Europe/Warsaw
#         days: Mon-Fri
#         from: "08:00"
#         to: "18:00"
#         spareNodes: 1
