{{- if not .Values.valkey.externalSecret }}
{{- $it := list . "valkey" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "toolwave.metadata" $it | nindent 2 }}
spec:
  selector:
    {{- include "toolwave.selector" $it | nindent 4 }}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "toolwave.metadata" $it | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ include "toolwave.name" . }}-valkey
  selector:
    matchLabels:
      {{- include "toolwave.selector" $it | nindent 6 }}
  template:
    metadata:
      # No version here, so that upgrading toolwave does not restart its store.
      labels:
        {{- include "toolwave.selector" $it | nindent 8 }}
    spec:
      {{- include "toolwave.pod" . | nindent 6 }}
      containers:
        - name: valkey
          image: {{ quote .Values.valkey.image }}
          {{- include "toolwave.container" . | nindent 10 }}
          command: [valkey-server]
          args:
            - --requirepass
            - $(VALKEYCLI_AUTH)
            - --dir
            - /data
            - --appendonly
            - "yes"
            - --save
            - ""
            - --maxmemory
            - {{ quote .Values.valkey.maxmemory }}
            # An evicted request id would let its batch run again.
            - --maxmemory-policy
            - noeviction
          env:
            - name: VALKEYCLI_AUTH
              valueFrom:
                secretKeyRef: {name: {{ include "toolwave.passwordSecret" . | quote }}, key: password}
          ports:
            - {name: valkey, containerPort: 6379}
          # Unlike PING, this is refused while the log is being loaded.
          readinessProbe:
            exec: {command: [valkey-cli, -e, dbsize]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 5
          livenessProbe:
            tcpSocket: {port: valkey}
            failureThreshold: 6
          resources: {{ toJson .Values.valkey.resources }}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.valkey.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.valkey.storage.size }}}
{{- end }}
