"""Language models as a job that `fucina.evidence` can check, profile, compare and audit."""
