{{- range $service, $port := include "toolwave.ports" . | fromYaml }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "toolwave.metadata" (list $ $service) | nindent 2 }}
spec:
  selector:
    {{- include "toolwave.selector" (list $ $service) | nindent 4 }}
  ports:
    - {name: api, port: {{ $port }}, targetPort: api}
{{- end }}
