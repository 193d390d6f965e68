"""What `octavo audit` runs. Only ``octavo.audit.adapters`` is public."""
