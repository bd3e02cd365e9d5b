"""The code under test in the suites of this folder. Each rank imports it afresh."""

import logging
import os
import threading
from dataclasses import dataclass
from pathlib import Path

import torch

DEVICE = torch.device("cuda" if os.environ.get("RANK") else "cpu")
FOLDER = Path(os.environ.get("RANK", "none"))
MODE = "lax"
SET_BY_CONFTEST = False
COUNT = 0
REGISTRY = {}
OPEN_FILES = []
_connection = None
log = logging.getLogger("library")


@dataclass
class Config:
    rate: int = 1


CONFIG = Config()


class OldWay(UserWarning):
    pass


class Model:
    def size(self):
        return 1

    @staticmethod
    def kind():
        return "plain"


def answer():
    return 42


def twice():
    return 2 * answer()


def set_mode(mode):
    global MODE
    MODE = mode


def count():
    global COUNT
    COUNT += 1


def lookup(name):
    return REGISTRY.get(name)


def leak():
    OPEN_FILES.append("file")


def connect():
    global _connection
    _connection = _connection or threading.Lock()
    return _connection
