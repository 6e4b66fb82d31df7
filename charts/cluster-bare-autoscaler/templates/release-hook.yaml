{{- /* `kubectl apply` would run this Job at once, and halt the controller. `helm template` cannot look anything up. */}}
{{- if and .Values.releaseHook.enabled (or .Values.releaseHook.evenIfTemplated (lookup "v1" "ConfigMap" .Release.Namespace "")) }}
{{- $component := include "cba.component" (list . "release") }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "cba.metadata" (list . "-release" (fromYaml $component)) | nindent 2 }}
  annotations:
    helm.sh/hook: pre-delete
    # A Job that failed stays, since its log names the nodes that are still off.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  activeDeadlineSeconds: {{ add .Values.releaseHook.timeoutSeconds 120 }}
  template:
    metadata:
      labels: {{- $component | nindent 8 }}
    spec:
      {{- include "cba.pod" (list . .Values) | nindent 6 }}
      restartPolicy: Never
      serviceAccountName: {{ .Values.serviceAccount.name | default (include "cba.name" .) | quote }}
      securityContext: {{- include "cba.podSecurity" . | nindent 8 }}
      containers:
        - name: release
          {{- include "cba.container" (list . dict) | nindent 10 }}
          command: [cba]
          args:
            - release
            - --namespace={{ .Release.Namespace }}
            - --timeout={{ int .Values.releaseHook.timeoutSeconds }}s
            - --config=/etc/cba/config/config.yaml
          resources: {{- toYaml .Values.releaseHook.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/cba/config, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ include "cba.name" . }}-config}
{{- end }}
