# The claim `model` holds a packed bundle, and the secret `shardc` has the API's key as `api-key`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardc
spec:
  selector:
    matchLabels: {app: shardc}
  template:
    metadata:
      labels: {app: shardc}
    spec:
      terminationGracePeriodSeconds: 35  # the pause below, and the 25 s that `serve` takes at most
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: shardc
          image: registry.example.com/shardc:0.1.0
          args: [serve, /model, --name, model, --host, 0.0.0.0, --log-format, json, --fit-max-tokens]
          env:
            - name: SHARDC_API_KEY
              valueFrom:
                secretKeyRef: {name: shardc, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 8Gi}  # `shardc inspect` gives each device's bytes
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
          lifecycle:
            preStop:
              sleep: {seconds: 5}  # until the service sends no more requests
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: model, mountPath: /model, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: model, persistentVolumeClaim: {claimName: model}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: shardc
spec:
  selector: {app: shardc}
  ports:
    - {port: 8000, targetPort: http}
