{{- with include "cba.earlierToken" . }}
apiVersion: v1
kind: Secret
metadata: {{- include "cba.metadata" (list $ "-agent-token") | nindent 2 }}
type: Opaque
data:
  {{ $.Values.agentToken.key | quote }}: {{ quote . }}
{{- end }}
