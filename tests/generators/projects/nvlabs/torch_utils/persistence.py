"""Embed the source code of a class in its pickles."""

import inspect
from pathlib import Path


def persistent_class(cls):
    source = Path(inspect.getfile(cls)).read_text()
    cls.__reduce__ = lambda self: (rebuild_network, (source, cls.__name__, vars(self)))
    return cls


def rebuild_network(source, name, state):
    scope = {"__name__": "embedded"}
    exec(source.replace("@persistence.persistent_class", ""), scope)
    network = object.__new__(scope[name])
    vars(network).update(state)
    return network
