# Only the leader speaks for the fleet, so those series move to another `instance` at a takeover, and have a gap at a
# restart. Rules about the fleet therefore pool its coordinators, and last_over_time keeps their clocks running.
# To watch several fleets, give each one's coordinators a `fleet` label.
groups:
  - name: fedge
    rules:
      - alert: FedgeCoordinatorDown
        expr: up{job="fedge-coordinator"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The coordinator does not answer. See journalctl -u fedge-coordinator.

      - alert: FedgeNoLeader
        expr: max by (job, fleet) (fedge_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No coordinator leads, so nothing is served. systemctl status fedge-coordinator says what is awaited.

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

      - alert: FedgeStoredDataDamaged
        expr: fedge_damaged_files > 0
        labels: {severity: critical}
        annotations:
          summary: A stored file is missing or does not match its hash. Run fedge-coordinator verify.

      - alert: FedgeDiskLow
        expr: fedge_disk_free_bytes < 2^30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The coordinator has under 1 GiB of disk left.

      - alert: FedgeJobFailed
        expr: >-
          max by (job, fleet, state) (fedge_jobs{state="failed"})
          > min by (job, fleet, state) (min_over_time(fedge_jobs{state="failed"}[30m]))
        labels: {severity: warning}
        annotations:
          summary: A job failed. fedge job list says which, and why.

      - alert: FedgeJobWaiting
        expr: max by (job, fleet, state) (last_over_time(fedge_jobs{state="waiting"}[3m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A job has waited for an hour. fedge job show says for what.

      - alert: FedgeRoundsStalled
        # The minutes of running are counted, since a young series has been "always running" from its first sample.
        # Half an hour is allowed for restarts and takeovers.
        expr: >-
          max by (job, fleet, state) (max_over_time(fedge_jobs{state="running"}[5m])) > 0
          and count_over_time((max by (job, fleet, state) (fedge_jobs{state="running"}) > 0)[6h30m:1m]) > 360
          and ignoring (state) sum by (job, fleet) (increase(fedge_rounds_total[6h])) == 0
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
        expr: >-
          sum by (job, fleet) (last_over_time(fedge_agents{state="offline"}[3m]))
          / sum by (job, fleet) (last_over_time(fedge_agents{state!="revoked"}[3m])) > 0.5
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Over half of the devices are offline. See fedge agent list.

      - alert: FedgeEnrolmentsRefused
        expr: sum by (job, fleet) (increase(fedge_enrolments_total{outcome!="issued"}[15m])) > 20
        labels: {severity: warning}
        annotations:
          summary: Many requests to join or renew were refused. Look for a spent token or a revoked device.

      - alert: FedgeIdentityClash
        # A new leader hears from the refused copy within five minutes.
        expr: max by (job, fleet) (max_over_time(fedge_identity_clashes[6m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Two devices have one identity, and only one of them counts. See fedge agent list.

      - alert: FedgeRootExpiring
        expr: >-
          max by (job, fleet, holder) (last_over_time(fedge_certificate_expiry_timestamp_seconds{holder="root"}[3m]))
          - time() < 365 * 86400
        labels: {severity: warning}
        annotations:
          summary: The root certificate expires within a year. Run fedge-coordinator rotate-ca.

      - alert: FedgeCanaryFailed
        expr: increase(fedge_rollouts_total{event="canary_failed"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: A canary turned a model back. fedge model show says why.

      - alert: FedgeModelFailing
        expr: max by (job, fleet, model, state) (last_over_time(fedge_model_devices{state="failed"}[3m])) > 0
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
