"""Runs on real parts: servers, schedulers and several hosts. `make test-infra` installs them and runs these."""
