"""The suite: small tasks that tell optimizers apart. Half choose constants, and half judge."""
