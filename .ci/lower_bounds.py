"""Prints the core dependencies, each pinned to its lower bound."""

import configparser

setup = configparser.ConfigParser()
setup.read("setup.cfg")
print(setup["options"]["install_requires"].strip().replace(">=", "=="))
