{{- if .Values.networkPolicy.enabled }}
{{- $ports := include "cba.ports" . | fromYaml }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "cba.metadata" (list . "-controller") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "cba.controllerSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- if or .Values.networkPolicy.metricsFrom .Values.networkPolicy.dashboardFrom }}
  ingress:
    {{- with .Values.networkPolicy.metricsFrom }}
    - ports: [{port: {{ $ports.metrics }}}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- with .Values.networkPolicy.dashboardFrom }}
    - ports: [{port: {{ $ports.http }}}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
  {{- end }}
{{- /* The other two agents are on the host's network, where policies do not apply. */}}
{{- if .Values.metricsDaemonset.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "cba.metadata" (list . "-metrics-agent") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "cba.component" (list . "metrics-agent") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ (get (include "cba.agents" . | fromYaml) "metrics-agent").port }}}]
      {{- /* No selector matches a controller on the host's network, so the port is then open to all. */}}
      {{- if not (include "cba.hostNetwork" .) }}
      from:
        - podSelector:
            matchLabels: {{- include "cba.controllerSelector" . | nindent 14 }}
        {{- with .Values.networkPolicy.metricsAgentFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
{{- end }}
{{- end }}
