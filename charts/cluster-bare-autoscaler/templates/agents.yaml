{{- range $component, $agent := include "cba.agents" . | fromYaml }}
{{- $values := get $.Values $agent.values }}
{{- if $values.enabled }}
{{- $selector := include "cba.component" (list $ $component) }}
{{- $acts := ne $component "metrics-agent" }}
{{- $reviews := and $acts (include "cba.mintsTokens" $) }}
{{- $static := and $acts (not $reviews) }}
{{- $socket := $values.socketActivationPath }}
{{- /* A mounted socket file goes stale when it is made again. Its directory does not, but all of /run is too much to share. */}}
{{- $inSharedDirectory := and $socket (has (dir $socket) (list "/" "/run" "/var/run" "/tmp")) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "cba.metadata" (list $ (print "-" $component) (fromYaml $selector)) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # Pods on sleeping nodes count as unavailable, while a percentage is taken of the awake nodes alone.
      maxUnavailable: 10000
  template:
    metadata:
      labels: {{- toYaml $agent.labels | nindent 8 }}
      {{- with $values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "cba.pod" (list $ $values) | nindent 6 }}
      {{- if $reviews }}
      serviceAccountName: {{ include "cba.name" $ }}-agent
      {{- end }}
      automountServiceAccountToken: {{ not (not $reviews) }}
      {{- if $acts }}
      hostNetwork: true
      {{- end }}
      {{- with $values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        {{- include "cba.podSecurity" $ | nindent 8 }}
        {{- if $socket }}
        supplementalGroups: [1050]
        {{- end }}
        {{- with $values.seLinuxOptions }}
        seLinuxOptions: {{- toYaml . | nindent 10 }}
        {{- end }}
      containers:
        - name: {{ $component }}
          {{- include "cba.container" (list $ $values.image) | nindent 10 }}
          command: [{{ $agent.command }}]
          env:
            - {name: CBA_PORT, value: "{{ $agent.port }}"}
            - name: CBA_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- if $reviews }}
            - {name: CBA_ORDERS_FROM, value: "system:serviceaccount:{{ $.Release.Namespace }}:{{ include "cba.name" $ }}-orders"}
            {{- else if $static }}
            - {name: CBA_TOKEN_FILE, value: {{ include "cba.tokenFile" $ }}}
            {{- end }}
            {{- with $socket }}
            - {name: CBA_SOCKET_PATH, value: {{ quote . }}}
            {{- end }}
            {{- with $values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ $agent.port }}}
          {{- include "cba.probes" (list $ $values "/healthz" "/healthz") | nindent 10 }}
          resources: {{- toYaml $values.resources | nindent 12 }}
      {{- if or $static $socket }}
          volumeMounts:
            {{- if $static }}
            {{- include "cba.tokenMount" $ | nindent 12 }}
            {{- end }}
            {{- with $socket }}
            - {name: socket, mountPath: {{ ternary . (dir .) $inSharedDirectory | quote }}, readOnly: true}
            {{- end }}
      volumes:
        {{- if $static }}
        {{- include "cba.tokenVolume" $ | nindent 8 }}
        {{- end }}
        {{- with $socket }}
        - name: socket
          hostPath:
            {{- if $inSharedDirectory }}
            path: {{ quote . }}
            {{- else }}
            path: {{ dir . | quote }}
            type: DirectoryOrCreate
            {{- end }}
        {{- end }}
      {{- end }}
{{- end }}
{{- end }}
