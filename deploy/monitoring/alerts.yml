groups:
  - name: fedge
    rules:
      - alert: FedgeCoordinatorDown
        expr: up{job="fedge-coordinator"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The coordinator does not answer. See journalctl -u fedge-coordinator.

      - alert: FedgeCannotLead
        expr: fedge_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A coordinator can neither lead nor stand by. systemctl status fedge-coordinator says why.

      - alert: FedgeStoragePaused
        expr: fedge_jobs_paused_by_storage > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Jobs wait for the coordinator's disk. Free some room, and they go on.

      - alert: FedgeDiskLow
        expr: fedge_disk_free_bytes < 2^30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The coordinator has under 1 GiB of disk left.

      - alert: FedgeJobFailed
        expr: delta(fedge_jobs{state="failed"}[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A job failed. fedge job list says which, and why.

      - alert: FedgeJobWaiting
        expr: fedge_jobs{state="waiting"} > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A job has waited for an hour. fedge job show says for what.

      - alert: FedgeRoundsStalled
        expr: min_over_time(fedge_jobs{state="running"}[6h]) > 0 and ignoring (state) increase(fedge_rounds_total[6h]) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Jobs are running, but no round was committed in six hours. See fedge job show.

      - alert: FedgeBadUpdates
        expr: increase(fedge_rejections_total{reason=~"exploded|non_finite|invalid"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: Updates were set aside as broken. fedge job show names the agents.

      - alert: FedgeAgentsOffline
        expr: fedge_agents{state="offline"} / ignoring (state) sum without (state) (fedge_agents{state!="revoked"}) > 0.5
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Over half of the devices are offline. See fedge agent list.

      - alert: FedgeEnrolmentsRefused
        expr: sum without (outcome) (increase(fedge_enrolments_total{outcome!="issued"}[15m])) > 20
        labels: {severity: warning}
        annotations:
          summary: Many requests to join or renew were refused. Look for a spent token or a revoked device.

      - alert: FedgeRootExpiring
        expr: fedge_certificate_expiry_timestamp_seconds{holder="root"} - time() < 365 * 86400
        labels: {severity: warning}
        annotations:
          summary: The root certificate expires within a year. Run fedge-coordinator rotate-ca.

      - alert: FedgeCanaryFailed
        expr: increase(fedge_rollouts_total{event="canary_failed"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: A canary turned a model back. fedge model show says why.

      - alert: FedgeModelFailing
        expr: fedge_model_devices{state="failed"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Some devices fail a live model's checks, and keep the one they had. fedge model show says why.

      - alert: FedgeAgentDisconnected
        expr: fedge_agent_connected == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A device cannot reach the coordinator. Run fedge-agent doctor on it.

      - alert: FedgeAgentCertificateExpiring
        expr: fedge_agent_certificate_expiry_timestamp_seconds - time() < 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A device's certificate expires within a day, and was not renewed. Run fedge-agent doctor on it.

      - alert: FedgeAgentClockSkew
        expr: abs(fedge_agent_clock_skew_seconds) > 120
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A device's clock is over two minutes off. Synchronise it.

      - alert: FedgeAgentDiskLow
        expr: fedge_agent_disk_free_bytes < 2^28
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A device has under 256 MiB of disk left.
