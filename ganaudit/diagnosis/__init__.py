"""Diagnose a training run from its logs. Only `recorder` and `probes` import torch."""
