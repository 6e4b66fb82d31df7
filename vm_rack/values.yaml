# What the rack adds to the documented install. The last release's chart must accept it too.
replicaCount: 1
nodeSelector: {kubernetes.io/hostname: control}
# Emulated guests need more time.
startupProbe: {periodSeconds: 5, failureThreshold: 120}
shutdownDaemonset:
  extraEnv:
    - {name: CBA_SOCKET_TIMEOUT, value: "20"}
    - {name: CBA_CHECK_TIMEOUT, value: "20"}
config:
  shutdownSettleTime: 50s
  shutdownManager: {timeoutSeconds: 45}
  minNodes: 0
  # Every case that powers off also wakes, and a test wake would add a boot.
  verifyWake: false
  pollInterval: 10s
  unneededFor: 5s
  cooldown: 5s
  bootCooldown: 5s
  bootstrapCooldownSeconds: 5
  backoff: {initial: 10s}
  wolBootTimeoutSeconds: 900
  replacement: {waitInterval: 2s}
  # An emulated guest is never idle.
  loadAverageStrategy: {nodeThreshold: 50, scaleDownThreshold: 50, scaleUpThreshold: 100, timeoutSeconds: 15}
