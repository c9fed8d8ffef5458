from pathlib import Path
from types import SimpleNamespace


class Configurations:
    def __init__(self, cfg_file):
        self.DATA = SimpleNamespace(num_classes=int(Path(cfg_file).read_text().split(":")[-1]))
        self.OPTIMIZATION = self.MODEL = self.STYLEGAN = self.MODULES = None
        self.RUN = SimpleNamespace()

    def update_cfgs(self, cfgs):
        vars(self.RUN).update(cfgs)
