{{- range $service, $port := include "toolwave.ports" . | fromYaml }}
{{- $own := get $.Values $service }}
{{- $it := list $ $service }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "toolwave.metadata" $it | nindent 2 }}
data:
  toolwave.toml: {{ include "toolwave.toml" $it | toJson }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "toolwave.metadata" $it | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "toolwave.selector" $it | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "toolwave.selector" $it | nindent 8 }}
      annotations:
        checksum/settings: {{ include "toolwave.toml" $it | sha256sum | quote }}
        {{- if $.Values.metrics.enabled }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
        {{- end }}
        {{- with $.Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "toolwave.pod" $ | nindent 6 }}
      {{- /* The 20 s are for stopping what is left, the last writes, and sending spans. */}}
      terminationGracePeriodSeconds: {{ add $.Values.preStopSeconds (div (add $own.drainTimeoutMs 999) 1000) 20 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "toolwave.selector" $it | nindent 14 }}
      containers:
        - name: {{ $service }}
          image: {{ include "toolwave.image" $ | quote }}
          {{- include "toolwave.container" $ | nindent 10 }}
          args: [{{ if ne $service "proxy" }}serve, {{ end }}{{ $service }}, --config, /etc/toolwave/toolwave.toml]
          env:
            {{- include "toolwave.env" $it | nindent 12 }}
          ports:
            - {name: api, containerPort: {{ $port }}}
            {{- if $.Values.metrics.enabled }}
            - {name: metrics, containerPort: 9464}
            {{- end }}
          {{- /* The proxy speaks HTTP, and forwards every path. */}}
          {{- $probe := ternary "tcpSocket: {port: api}" "grpc: {port: 7470}" (eq $service "proxy") }}
          startupProbe: { {{- $probe }}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 120}
          readinessProbe: { {{- $probe }}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: { {{- $probe }}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          lifecycle:
            preStop:
              sleep: {seconds: {{ int $.Values.preStopSeconds }}}
          resources: {{ toJson $own.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: settings, mountPath: /etc/toolwave}
            - {name: auth, mountPath: /run/toolwave/auth}
            - {name: state, mountPath: /var/lib/toolwave}
            - {name: tmp, mountPath: /tmp}
            {{- if $.Values.tls.secretName }}
            - {name: tls, mountPath: /run/toolwave/tls}
            {{- end }}
            {{- if $own.workspace }}
            - {name: workspace, mountPath: /workspace}
            {{- end }}
      volumes:
        - name: settings
          configMap: {name: {{ include "toolwave.name" $ }}-{{ $service }}}
        - name: auth
          secret:
            secretName: {{ include "toolwave.tokenSecret" $ | quote }}
            items: [{key: tokens, path: tokens}]
            defaultMode: 288 # 0440
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- with $.Values.tls.secretName }}
        - name: tls
          secret:
            secretName: {{ quote . }}
            defaultMode: 288
        {{- end }}
        {{- with $own.workspace }}
        - name: workspace
          {{- toYaml . | nindent 10 }}
        {{- end }}
{{- end }}
