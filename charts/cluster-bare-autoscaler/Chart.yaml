apiVersion: v2
name: cluster-bare-autoscaler
description: Powers idle Kubernetes machines off, wakes them when needed, and replaces outdated ones
type: application
version: 0.2.0
appVersion: 0.2.0
keywords: [autoscaler, bare-metal, wake-on-lan, power]
