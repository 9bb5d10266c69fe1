# Two replicas that share a Redis store. See docs/containers.md for the secret that they need.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: agentserve
spec:
  replicas: 2
  selector:
    matchLabels:
      app: agentserve
  template:
    metadata:
      labels:
        app: agentserve
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8443"
    spec:
      # The pause below, the server's grace of 25 s, and time for teardown.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: agent
          image: registry.example.com/your-agent:1.0.0
          ports:
            - name: http
              containerPort: 8443
            - name: grpc
              containerPort: 50051
          env:
            - name: AGENTSERVE_NO_TLS # the ingress ends TLS
              value: "true"
            - name: AGENTSERVE_PUBLIC_URL
              value: https://agents.example.com
            - name: AGENTSERVE_PUBLIC_GRPC_URL
              value: grpcs://grpc.agents.example.com:443
            # Narrow this to the ingress. Without it, all callers share one allowance of failed logins.
            - name: AGENTSERVE_TRUSTED_PROXIES
              value: 10.0.0.0/8
            - name: AGENTSERVE_JWT_ISSUER
              value: https://auth.example.com
            - name: AGENTSERVE_JWT_AUDIENCE
              value: https://agents.example.com
            - name: AGENTSERVE_STORE_FILE
              value: /secrets/store
            - name: AGENTSERVE_LOG_FORMAT
              value: json
          startupProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              # SIGTERM closes the listeners at once, so first let the service stop sending here.
              exec:
                command: [sleep, "5"]
          resources:
            requests:
              cpu: 250m
              memory: 192Mi
            limits:
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: state
              mountPath: /state
            - name: tmp
              mountPath: /tmp
            - name: secrets
              mountPath: /secrets
              readOnly: true
      volumes:
        - name: state # tasks are in Redis, so this may go with the pod
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: secrets
          secret:
            secretName: agentserve
---
apiVersion: v1
kind: Service
metadata:
  name: agentserve
spec:
  selector:
    app: agentserve
  ports:
    - name: http
      port: 8443
      targetPort: http
    - name: grpc
      port: 50051
      targetPort: grpc
      appProtocol: kubernetes.io/h2c
