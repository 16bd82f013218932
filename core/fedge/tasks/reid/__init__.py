"""Person re-identification, after FedReID (Zhuang et al., 2020)."""
