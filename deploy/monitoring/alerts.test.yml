# promtool test rules alerts.test.yml
# Each alert has a case in which it fires, then a near miss in which it does not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="fedge-coordinator"}', values: 1 1 0x20}
    alert_rule_test:
      - alertname: FedgeCoordinatorDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: fedge-coordinator}
            exp_annotations:
              summary: The coordinator does not answer. See journalctl -u fedge-coordinator.
  - interval: 1m
    input_series:
      - {series: 'up{job="fedge-coordinator"}', values: 1 1 0 0 1x20}
    alert_rule_test:
      - {alertname: FedgeCoordinatorDown, eval_time: 3m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_leader{fleet="x",instance="a"}', values: 1 0x20}
      - {series: 'fedge_leader{fleet="x",instance="b"}', values: 0x21}
      - {series: 'fedge_leader{fleet="y",instance="c"}', values: 1x21}
    alert_rule_test:
      - alertname: FedgeNoLeader
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: x}
            exp_annotations:
              summary: No coordinator leads, so nothing is served. systemctl status fedge-coordinator says what is awaited.
  - interval: 1m
    input_series:
      - {series: 'fedge_leader{instance="a",zone="1"}', values: 1 0x20}
      - {series: 'fedge_leader{instance="b",zone="2"}', values: 0 0 1x20}
    alert_rule_test:
      - {alertname: FedgeNoLeader, eval_time: 3m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_damaged_files', values: 0 1x20}
    alert_rule_test:
      - alertname: FedgeStoredDataDamaged
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A stored file is missing or does not match its hash. Run fedge-coordinator verify.
  - interval: 1m
    input_series:
      - {series: 'fedge_damaged_files', values: 0x20}
    alert_rule_test:
      - {alertname: FedgeStoredDataDamaged, eval_time: 10m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_ready', values: 1 0x20}
    alert_rule_test:
      - alertname: FedgeCannotLead
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A coordinator can neither lead nor stand by. systemctl status fedge-coordinator says why.
  - interval: 1m
    input_series:
      - {series: 'fedge_ready', values: 1 0 1x20}
    alert_rule_test:
      - {alertname: FedgeCannotLead, eval_time: 3m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_jobs_paused_by_storage', values: 0 1x20}
    alert_rule_test:
      - alertname: FedgeStoragePaused
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Jobs wait for the coordinator's disk. Free some room, and they go on.
  - interval: 1m
    input_series:
      - {series: 'fedge_jobs_paused_by_storage', values: 0 1 0x20}
    alert_rule_test:
      - {alertname: FedgeStoragePaused, eval_time: 3m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_disk_free_bytes', values: 1000000000x20}
    alert_rule_test:
      - alertname: FedgeDiskLow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The coordinator has under 1 GiB of disk left.
  - interval: 1m
    input_series:
      - {series: 'fedge_disk_free_bytes', values: 1100000000x20}
    alert_rule_test:
      - {alertname: FedgeDiskLow, eval_time: 15m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_jobs{state="failed"}', values: 3x10 4x10}
    alert_rule_test:
      - alertname: FedgeJobFailed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, state: failed}
            exp_annotations:
              summary: A job failed. fedge job list says which, and why.
  - interval: 1m
    input_series:
      - {series: 'fedge_jobs{state="failed"}', values: 3x20}
    alert_rule_test:
      - {alertname: FedgeJobFailed, eval_time: 15m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_jobs{state="waiting"}', values: 1x90}
    alert_rule_test:
      - alertname: FedgeJobWaiting
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, state: waiting}
            exp_annotations:
              summary: A job has waited for an hour. fedge job show says for what.
  - interval: 1m
    input_series:
      - {series: 'fedge_jobs{state="waiting"}', values: 1x40 0 1x50}
    alert_rule_test:
      - {alertname: FedgeJobWaiting, eval_time: 80m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_jobs{state="running"}', values: 1x400}
      - {series: 'fedge_rounds_total', values: 5x400}
    alert_rule_test:
      - alertname: FedgeRoundsStalled
        eval_time: 390m
        exp_alerts:
          - exp_labels: {severity: warning, state: running}
            exp_annotations:
              summary: Jobs are running, but no round was committed in six hours. See fedge job show.
  - interval: 1m
    input_series:
      - {series: 'fedge_jobs{state="running"}', values: 0x300 1x100}
      - {series: 'fedge_rounds_total', values: 5x400}
    alert_rule_test:
      - {alertname: FedgeRoundsStalled, eval_time: 390m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_rejections_total{reason="exploded"}', values: 0x10 1x10}
      - {series: 'fedge_rejections_total{reason="declined"}', values: 0+1x20}
    alert_rule_test:
      - alertname: FedgeBadUpdates
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, reason: exploded}
            exp_annotations:
              summary: Updates were set aside as broken. fedge job show names the agents.
  - interval: 1m
    input_series:
      - {series: 'fedge_rejections_total{reason="exploded"}', values: 0x20}
      - {series: 'fedge_rejections_total{reason="declined"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: FedgeBadUpdates, eval_time: 15m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_agents{state="offline"}', values: 6x60}
      - {series: 'fedge_agents{state="online"}', values: 4x60}
      - {series: 'fedge_agents{state="sitting_out"}', values: 0x60}
      - {series: 'fedge_agents{state="revoked"}', values: 50x60}
    alert_rule_test:
      - alertname: FedgeAgentsOffline
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Over half of the devices are offline. See fedge agent list.
  - interval: 1m
    input_series:
      - {series: 'fedge_agents{state="offline"}', values: 4x60}
      - {series: 'fedge_agents{state="online"}', values: 2x60}
      - {series: 'fedge_agents{state="sitting_out"}', values: 4x60}
      - {series: 'fedge_agents{state="revoked"}', values: 0x60}
    alert_rule_test:
      - {alertname: FedgeAgentsOffline, eval_time: 40m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_enrolments_total{outcome="refused"}', values: 0+1x30}
      - {series: 'fedge_enrolments_total{outcome="limited"}', values: 0+1x30}
      - {series: 'fedge_enrolments_total{outcome="issued"}', values: 0x30}
    alert_rule_test:
      - alertname: FedgeEnrolmentsRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Many requests to join or renew were refused. Look for a spent token or a revoked device.
  - interval: 1m
    input_series:
      - {series: 'fedge_enrolments_total{outcome="refused"}', values: 0+1x30}
      - {series: 'fedge_enrolments_total{outcome="limited"}', values: 0x30}
      - {series: 'fedge_enrolments_total{outcome="issued"}', values: 0+50x30}
    alert_rule_test:
      - {alertname: FedgeEnrolmentsRefused, eval_time: 20m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_identity_clashes{instance="first"}', values: 0x4 1x4 0x40}
      - {series: 'fedge_identity_clashes{instance="second"}', values: 0x14 1x4 0x30}
    alert_rule_test:
      - {alertname: FedgeIdentityClash, eval_time: 3m, exp_alerts: []}
      - alertname: FedgeIdentityClash
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Two devices have one identity, and only one of them counts. See fedge agent list.
      - {alertname: FedgeIdentityClash, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_certificate_expiry_timestamp_seconds{holder="root"}', values: 31000000x20}
    alert_rule_test:
      - alertname: FedgeRootExpiring
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, holder: root}
            exp_annotations:
              summary: The root certificate expires within a year. Run fedge-coordinator rotate-ca.
  - interval: 1m
    input_series:
      - {series: 'fedge_certificate_expiry_timestamp_seconds{holder="root"}', values: 32000000x20}
    alert_rule_test:
      - {alertname: FedgeRootExpiring, eval_time: 15m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_agent_connected', values: 0x30}
    alert_rule_test:
      - alertname: FedgeAgentDisconnected
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A device cannot reach the coordinator. Run fedge-agent doctor on it.
  - interval: 1m
    input_series:
      - {series: 'fedge_agent_connected', values: 0x10 1 0x20}
    alert_rule_test:
      - {alertname: FedgeAgentDisconnected, eval_time: 20m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_agent_certificate_expiry_timestamp_seconds', values: 80000x30}
    alert_rule_test:
      - alertname: FedgeAgentCertificateExpiring
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A device's certificate expires within a day, and was not renewed. Run fedge-agent doctor on it.
  - interval: 1m
    input_series:
      - {series: 'fedge_agent_certificate_expiry_timestamp_seconds', values: 200000x30}
    alert_rule_test:
      - {alertname: FedgeAgentCertificateExpiring, eval_time: 20m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_agent_clock_skew_seconds', values: -200x30}
    alert_rule_test:
      - alertname: FedgeAgentClockSkew
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A device's clock is over two minutes off. Synchronise it.
  - interval: 1m
    input_series:
      - {series: 'fedge_agent_clock_skew_seconds', values: 30x30}
    alert_rule_test:
      - {alertname: FedgeAgentClockSkew, eval_time: 20m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_agent_disk_free_bytes', values: 200000000x30}
    alert_rule_test:
      - alertname: FedgeAgentDiskLow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A device has under 256 MiB of disk left.
  - interval: 1m
    input_series:
      - {series: 'fedge_agent_disk_free_bytes', values: 300000000x30}
    alert_rule_test:
      - {alertname: FedgeAgentDiskLow, eval_time: 20m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_rollouts_total{event="canary_failed"}', values: 0 0 1x30}
    alert_rule_test:
      - alertname: FedgeCanaryFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, event: canary_failed}
            exp_annotations:
              summary: A canary turned a model back. fedge model show says why.
  - interval: 1m
    input_series:
      - {series: 'fedge_rollouts_total{event="canary_passed"}', values: 0 0 1x30}
    alert_rule_test:
      - {alertname: FedgeCanaryFailed, eval_time: 20m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'fedge_model_devices{model="digits",state="failed"}', values: 0 2x30}
    alert_rule_test:
      - alertname: FedgeModelFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: digits, state: failed}
            exp_annotations:
              summary: Some devices fail a live model's checks, and keep the one they had. fedge model show says why.
  - interval: 1m
    input_series:
      - {series: 'fedge_model_devices{model="digits",state="failed"}', values: 0 2x10 0x20}
    alert_rule_test:
      - {alertname: FedgeModelFailing, eval_time: 20m, exp_alerts: []}
