{{- if and .Values.fence.enabled (semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version) }}
{{- $name := printf "%s-%s" (include "cba.name" .) .Release.Namespace }}
# Refuses every pod for a node whose machine is about to stop. The controller labels such a node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "cba.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore # A fault here must block no pod. The controller finds it by its proof.
  paramKind: {apiVersion: v1, kind: Node}
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods, pods/binding, bindings]
  variables:
    - name: target
      expression: "has(object.target) ? object.target.?name.orValue('') : object.spec.?nodeName.orValue('')"
    - name: boot
      expression: "params.?status.?nodeInfo.?bootID.orValue('')"
  validations:
    - expression: >-
        variables.target != params.metadata.name ||
        !(params.metadata.labels['cba.dev/fenced'] in ['true', string(variables.boot)])
      messageExpression: "'node ' + params.metadata.name + ' is about to stop, and has the label cba.dev/fenced'"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "cba.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  paramRef:
    parameterNotFoundAction: Allow
    selector:
      matchExpressions:
        - {key: cba.dev/fenced, operator: Exists}
{{- end }}
