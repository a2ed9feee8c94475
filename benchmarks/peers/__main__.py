"""Calls `module:function` of this folder with arguments in JSON, and prints its result as JSON."""

import json
import pkgutil
import sys

if __name__ == "__main__":
    name, arguments = sys.argv[1:]
    print(json.dumps(pkgutil.resolve_name(f"benchmarks.peers.{name}")(**json.loads(arguments))))
